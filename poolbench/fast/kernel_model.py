"""A network that runs as it was written, but for kernels at its sites."""

from poolbench.fast.kernels.planning import NOT_A_WINDOW_REDUCTION, first_reason
from poolbench.fast.kernels.shortcut import KernelShortcut, add_kernels
from poolbench.fast.paths import KERNELS, FastModel
from poolbench.network.assembly import Network
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState


class KernelModel(PlainModel, FastModel):
    def __init__(self, trial: TrialState) -> None:
        super().__init__(trial)
        use_kernels(trial.network)

    def paths(self, number: int) -> dict[str, str | None]:
        return {KERNELS: kernel_use(self.trials[0].network)}


def use_kernels(network: Network) -> None:
    for site in network.sites().values():
        add_kernels(site, checks_itself=False)


def kernel_use(network: Network) -> str | None:
    """None if a kernel has pooled at a site, or else why none has at the first swapped one."""
    sites = network.sites()
    modules = [module for site in (sites[network.swaps[0].site], *sites.values()) for module in site.modules()]
    shortcuts = [each for module in modules if isinstance(each := getattr(module, "shortcut", None), KernelShortcut)]
    return first_reason([shortcut.refusal for shortcut in shortcuts] or [NOT_A_WINDOW_REDUCTION])
