"""One policy, evaluated with deterministic and with sampled actions."""

from dataclasses import dataclass
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.evaluation.evaluate import evaluate_constrained_policy
from sb3_constraints.evaluation.verdict import VERDICTS, Evaluation


@dataclass(frozen=True)
class Assessment:
    """The two evaluations of one policy."""

    deterministic: Evaluation
    sampled: Evaluation

    @classmethod
    def measure(cls, model: Any, env: VecEnv, n_episodes: int, **options: Any) -> "Assessment":
        """Run ``n_episodes`` of each kind. The options are those of ``evaluate_constrained_policy``."""
        return cls(*(evaluate_constrained_policy(model, env, n_episodes, kind, **options) for kind in (True, False)))

    @property
    def feasible(self) -> bool:
        """Whether both kinds of action meet every limit."""
        return self.deterministic.feasible and self.sampled.feasible

    @property
    def verdict(self) -> str:
        """The worse of the two."""
        return max(self.deterministic.verdict, self.sampled.verdict, key=VERDICTS.index)

    @property
    def excess(self) -> dict[str, float]:
        """The worse of the two kinds' ``excess``."""
        both = (self.deterministic.excess, self.sampled.excess)
        return {key: max(each[key] for each in both if key in each) for key in both[0] | both[1]}

    @property
    def rank(self) -> tuple[float, float]:
        """Higher is better: the least violation first, and then the highest deterministic return."""
        return -sum(max(excess, 0.0) for excess in self.excess.values()), self.deterministic.mean_reward

    def to_dict(self) -> dict[str, Any]:
        """JSON values."""
        kinds = {"deterministic": self.deterministic.to_dict(), "sampled": self.sampled.to_dict()}
        episodes = max(kind["episodes"] for kind in kinds.values())
        return {"verdict": self.verdict, "feasible": self.feasible, "episodes": episodes, **kinds}
