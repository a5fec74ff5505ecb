"""The methods that the FedX paper compares with. They prune single weights."""

from fedx_flower.baselines.base import Baseline
from fedx_flower.baselines.feddip import FedDIP
from fedx_flower.baselines.feddst import FedDST
from fedx_flower.baselines.lotteryfl import LotteryFL
from fedx_flower.baselines.prunefl import PruneFL

BASELINES: dict[str, type[Baseline]] = {
    "feddst": FedDST,
    "feddip": FedDIP,
    "lotteryfl": LotteryFL,
    "prunefl": PruneFL,
}
