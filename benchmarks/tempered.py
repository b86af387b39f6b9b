"""A ten-line plugin operator, for the study that times one."""

from torch import Tensor

from poolbench.plugin import WindowOperator, hookimpl


class Tempered(WindowOperator):
    name = "tempered"
    temperature: float = 1.0

    def reduce(self, window: Tensor) -> Tensor:
        return (window * (window / self.temperature).softmax(-1)).sum(-1)


@hookimpl
def poolbench_operators() -> list[type[WindowOperator]]:
    return [Tempered]
