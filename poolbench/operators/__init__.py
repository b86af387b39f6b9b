"""The built-in operators."""

from poolbench.operators.alpha import Alpha
from poolbench.operators.attention import Lip, Universal
from poolbench.operators.attentive_heads import Attention, EfficientProbing, GatedAttention, SimPool
from poolbench.operators.filters import Blur, MaxBlur, Spectral
from poolbench.operators.gated import Gated
from poolbench.operators.heads import AvgMax, ClassToken, MeanStd
from poolbench.operators.identity import Identity
from poolbench.operators.lse import Lse
from poolbench.operators.order import Median, Min, RankWeighted
from poolbench.operators.per_site import PerSite
from poolbench.operators.power import Gem, Lp
from poolbench.operators.pyramid import Spp
from poolbench.operators.sampling import FractionalMax, S3Pool, Stochastic
from poolbench.operators.soft import AdaPool, DetailPreserving, SoftPool
from poolbench.operators.standard import Avg, AvgTopK, Max, TMaxAvg
from poolbench.operators.user_module import ModuleOperator
from poolbench.plugin import Operator, hookimpl


@hookimpl
def poolbench_operators() -> list[type[Operator]]:
    return [
        *(Max, Avg, AvgTopK, TMaxAvg, Alpha, Identity),
        *(Min, Median, RankWeighted, Lp, Gem, Lse, SoftPool, AdaPool, DetailPreserving, Gated, Lip, Universal),
        *(Blur, MaxBlur, Spectral, Stochastic, S3Pool, FractionalMax, Spp),
        *(ClassToken, AvgMax, MeanStd, GatedAttention, Attention, SimPool, EfficientProbing),
        *(ModuleOperator, PerSite),
    ]
