"""Reports for people: the terminal, Markdown, LaTeX, CSV, JUnit and HTML."""
