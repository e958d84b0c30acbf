"""The [diloco] section of a config."""

from .policy import Policy

OUTER_LR, OUTER_MOMENTUM, MOMENTUM_STEPS = 1.0, 0.8, 1000


class Settings(Policy, frozen=True, forbid_unknown_fields=True, kw_only=True):
    outer_lr: float = OUTER_LR
    outer_momentum: float = OUTER_MOMENTUM
    momentum_steps: int = MOMENTUM_STEPS
    advice: bool = True
    patience_s: float = 5.0
    start_s: float = 120.0
