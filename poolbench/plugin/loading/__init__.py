"""How users' code is imported, and how we learn what it depends on. Plugins need nothing from here."""
