"""Judging a policy on an env that has been matched to the one that it was trained on."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_constraints.core.constraint_set import VIOLATION
from sb3_constraints.core.costs import CostLedger, sign_doubt
from sb3_constraints.core.errors import ConstraintWarning, CostError, InputError
from sb3_constraints.core.infos import array_key
from sb3_constraints.core.limits import CostLimit, CostModes, Limit, by_entry, inherit, parse_limits
from sb3_constraints.core.modes import MODES
from sb3_constraints.core.sides import sides_of
from sb3_constraints.core.statistics import mean_upper_bound
from sb3_constraints.evaluation.actors import is_controller, make_actor
from sb3_constraints.evaluation.episodes import Episodes, run_episodes
from sb3_constraints.evaluation.verdict import ANY_VIOLATION, Bound, Evaluation, bound_on_mean
from sb3_constraints.wrappers.layers import as_vec_env, has_time_limit, layer_names
from sb3_constraints.wrappers.normalization import is_blank, moments, same_statistics
from sb3_constraints.wrappers.ownership import owner_of
from sb3_constraints.wrappers.shield_state import boundary_source, has_shield, shield_problem
from sb3_constraints.wrappers.step_watch import StepWatch
from sb3_constraints.wrappers.training_setup import TrainingSetup, setup_of, shapes, working_layers

MAX_EPISODE_STEPS = 1_000_000  # unless a TimeLimit says that episodes end
ENDLESS_STEPS = 100_000  # after which an env whose limits need no end is taken to have none


def evaluate_constrained_policy(
    model: Any,
    env: gym.Env | VecEnv,
    n_eval_episodes: int = 50,
    deterministic: bool = True,
    *,
    cost_limit: CostLimit = None,
    cost_mode: CostModes | None = None,
    confidence: float = 0.95,
    max_episodes: int | None = None,
    require_shield: bool = True,
    require_wrappers: bool = True,
) -> Evaluation:
    """Run whole episodes with the model's own statistics and shield, and judge their costs. Nothing learns from them.

    :param model: any SB3 model or anything with its ``predict``, a ``Controller``, or a function of one observation
    :param env: the env, wrapped as it was in training. ``VecNormalize`` may be left out
    :param n_eval_episodes: how many episodes, shared evenly among vectorised envs
    :param deterministic: use the policy's most likely action rather than a sample
    :param cost_limit: as for ``LagrangianPPO``; the model's own if omitted
    :param cost_mode: as for ``LagrangianPPO``; the model's own if omitted
    :param confidence: the level of each cost's upper bound
    :param max_episodes: double the episodes, up to this many, until the verdict is decided. The level still holds
    :param require_shield: pass False to judge a shield-trained model on an env with no shield
    :param require_wrappers: pass False to judge it without a cost, observation or action wrapper that training had
    """
    last = n_eval_episodes if max_episodes is None else max_episodes
    if not (isinstance(last, Integral) and isinstance(n_eval_episodes, Integral) and 1 <= n_eval_episodes <= last):
        raise InputError("n_eval_episodes must be a whole number of at least 1, and max_episodes no less than that.")
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence!r}.")
    looks = [min(n_eval_episodes * 2**look, last) for look in range(1 + math.ceil(math.log2(last / n_eval_episodes)))]
    notes: list[str] = []
    with _matched(model, as_vec_env(env), require_shield, require_wrappers, notes) as venv:
        # Each look gets an equal share of the chance of error.
        trial = _Trial(model, venv, deterministic, cost_limit, cost_mode, 1 - (1 - confidence) / len(looks), notes)
        for count in looks:
            if _is_decided(result := trial.play_to(count), trial.confidence, count == last):
                break
    return replace(result, notes=result.notes + notes)


@contextmanager
def _matched(
    model: Any, venv: VecEnv, require_shield: bool, require_wrappers: bool, notes: list[str]
) -> Iterator[VecEnv]:
    """The env with the model's statistics and shield. What it had learned itself is put back afterwards."""
    if (owner := owner_of(venv)) is not None:
        owner._env_was_borrowed = True
    if not isinstance(model, BaseAlgorithm):
        yield venv
        return
    setup, own = setup_of(model), TrainingSetup.of_env(venv)
    if not setup.is_known:
        notes.append("The model has no record of its training env, so this assumes that the env is wrapped alike.")
    if not moments(setup.normalizer):
        setup.normalizer = None  # scaled rewards make no difference here
    if own.normalizer is None or is_blank(own.normalizer) or setup.normalizer is None or setup.is_untrained:
        own.normalizer = None
    if setup.shield_state in (None, own.shield_state) or shield_problem(venv):
        own.shield_state = None
    matched = model._wrap_env(setup.restore(venv, require_shield and not setup.is_unshielded))
    try:
        if (given := shapes(matched.observation_space)) != (wanted := shapes(model.observation_space)):
            raise InputError(
                f"The model takes observations of the shape {wanted}, not {given}. Wrap the env as in training."
            )
        if not same_statistics(own.normalizer, setup.normalizer):
            notes.append("The env's VecNormalize had other statistics. This verdict is for the model's own.")
        if require_wrappers and (gone := setup.lacking(own.layers)):
            raise InputError(
                f"This model was trained behind {', '.join(gone)}, which this env lacks, so the verdict would be about "
                "another policy or cost. Wrap the env as in training or, on purpose, pass require_wrappers=False."
            )
        notes += filter(None, [setup.differences(own.layers)])
        yield matched
    finally:
        replace(own, is_known=False).restore(venv)


class _Trial:
    """The episodes played so far, and the limits that they are judged by."""

    def __init__(
        self,
        model: Any,
        venv: VecEnv,
        deterministic: bool,
        cost_limit: CostLimit,
        cost_mode: CostModes | None,
        confidence: float,
        notes: list[str],
    ) -> None:
        self.actor, self.confidence = make_actor(model, venv, deterministic), confidence
        self.trained = getattr(model, "constraints", {})
        self.limits, self.are_the_models = limits_of(model, cost_limit, cost_mode), cost_limit is None
        shield = model.shield if is_controller(model) else None
        self.is_shielded = shield is not None or has_shield(venv)
        self.source = boundary_source(venv) if shield is None else shield.boundary_source
        # With no declared limit, a shielded env need not have a cost of its own.
        is_undeclared = cost_limit is None and getattr(model, "cost_limit", None) is None
        has_seen_cost = "cost" in self.trained and self.trained["cost"].was_reported
        self.cost_is_optional = is_undeclared and self.is_shielded and not has_seen_cost
        if problem := (shield_problem(venv) if shield is None else shield.problem):
            notes.append(problem)
        modes = {key: limit.mode for key, limit in self.limits.items()}
        sizes = {key: size for key, size in getattr(self.trained, "sizes", {}).items() if key in modes}
        self.ledger = CostLedger({VIOLATION: "sum"} | modes, venv.num_envs, sizes)
        self.episodes, self.window = Episodes(), 0

    def play_to(self, count: int) -> Evaluation:
        """Play until there are this many episodes, and judge them all."""
        venv, ledger = self.actor.venv, self.ledger
        may_be_endless = not any(limit.needs_episode_ends for limit in self.limits.values())
        longest = max((constraint.longest_episode for constraint in self.trained.values()), default=0)
        cut_after = (
            math.inf
            if has_time_limit(venv)
            else max(ENDLESS_STEPS if may_be_endless else MAX_EPISODE_STEPS, 2 * longest)
        )
        never_ended = not longest and any(each.history and not each.total_episodes for each in self.trained.values())
        window = math.ceil(max(ENDLESS_STEPS / count, ENDLESS_STEPS / 10 / math.ceil(count / venv.num_envs)))
        self.window = window if may_be_endless and never_ended and cut_after < math.inf else 0
        with StepWatch().over(venv, ledger.modes):
            if not run_episodes(
                self.actor, ledger, self.episodes, count - len(self.episodes.rewards), cut_after, self.window
            ):
                if not may_be_endless:
                    raise CostError(
                        f"An episode passed {cut_after} steps. Wrap the env in a TimeLimit or, if episodes never end, "
                        "limit the mean cost of a step with cost_mode='mean'."
                    )
                self.episodes, self.window = Episodes(), window
                run_episodes(self.actor, ledger, self.episodes, count, window=window)
        layers = working_layers(layer_names(venv))
        return self._judge(self._limits_in_force(layers), layers)

    def _limits_in_force(self, layers: list[str]) -> dict[str, Limit]:
        """Raises unless the episodes have measured what each limit bounds."""
        ledger, limits = self.ledger, by_entry(self.limits, self.ledger.sizes)
        if self.cost_is_optional and "cost" in limits.keys() - ledger.reported and not ledger.similar_keys("cost"):
            del limits["cost"]
        for key in [*limits, *[VIOLATION] * self.is_shielded]:
            trained = self.trained.get(key)
            if key not in ledger.reported and not (trained and trained.may_be_silent(layers)):
                raise trained.missing_error(ledger, layers) if trained else ledger.missing_error(key)
            time_limit = (trained.time_limit or 0) if trained and self.are_the_models else 0
            longest, has_lower = max(self.episodes.lengths), key in limits and limits[key].lower is not None
            # Shorter episodes keep an upper limit more easily, and longer ones a lower limit.
            is_easier = time_limit and (any(self.episodes.timeouts) if longest < time_limit else has_lower)
            if is_easier and longest != time_limit and MODES[self.ledger.modes[key]].needs_episode_ends:
                raise InputError(
                    f"The limit on {key!r} was set for episodes of {time_limit} steps, but these "
                    f"{'time out after' if longest < time_limit else 'last up to'} {longest}. "
                    "Use training's time limit, or pass a cost_limit for this one."
                )
        return limits

    def _judge(self, limits: dict[str, Limit], layers: list[str]) -> Evaluation:
        episodes, notes, bounds, sides = self.episodes, [], {}, sides_of(limits)
        for name, side in sides.items():
            trained = self.trained.get(name)
            record = trained if trained and trained.has_seen_the_like(layers, max(episodes.lengths)) else None
            bounds[name] = bound_on_mean(episodes.costs[side.key], side, record, self.confidence)
        for key, limit in limits.items():
            trained = self.trained.get(key)
            ranges = [*self.ledger.ranges[key], *(trained.cost_range if trained else ())]
            if doubt := sign_doubt(key, limit, min(ranges), max(ranges)):
                warnings.warn(doubt, ConstraintWarning, stacklevel=4)
                notes.append(doubt)
        if self.window in episodes.lengths:
            notes.append(f"The episodes do not end, so each of these is a stretch of {self.window} steps.")
            bounds = dict.fromkeys(bounds, Bound(math.inf, "unknown: stretches of one run are not independent"))
        if VIOLATION in self.ledger.reported and VIOLATION not in limits:
            violating = np.count_nonzero(episodes.costs[VIOLATION])
            rate = mean_upper_bound(np.sign(episodes.costs[VIOLATION]), 1, self.confidence)
            notes.append(
                f"{violating} of the episodes left the shield's safe set. The true share may be up to {rate:.1%}."
            )
            # A lower limit on the boundary's cost says nothing against violations.
            if not any(array_key(key) == self.source and limit.upper is not None for key, limit in limits.items()):
                # With no other limit, a clean sample alone must not pass for a confirmed one.
                bounds[VIOLATION] = Bound(
                    math.inf, ANY_VIOLATION if limits else "unknown: no sample confirms a limit of 0"
                )
                limits = limits | {VIOLATION: Limit(0)}
        elif not limits:
            notes.append("There is no limit, so any policy is feasible.")
        below = {side.key: bounds[name] for name, side in sides.items() if side.kind == "lower"}
        return Evaluation(
            list(episodes.rewards),
            list(episodes.lengths),
            {key: list(episodes.costs[key]) for key in limits},
            {key: limit.range[1] for key, limit in limits.items()},
            {key: math.inf if below.get(key) is bounds[key] else bounds[key].value for key in limits},
            {key: "; ".join(dict.fromkeys([below.get(key, bounds[key]).basis, bounds[key].basis])) for key in limits},
            notes,
            {key: limit.lower for key, limit in limits.items() if limit.lower is not None},
            {key: -bound.value for key, bound in below.items()},
            {key: limit.risk for key, limit in limits.items() if limit.risk is not None},
        )


def limits_of(model: Any, cost_limit: CostLimit, cost_mode: CostModes | None) -> dict[str, Limit]:
    """The limits to judge by. Whatever the arguments leave unsaid is the model's own."""
    own = parse_limits(getattr(model, "cost_limit", None), getattr(model, "cost_mode", "sum"))
    if cost_limit is None and cost_mode is None:
        return own
    if cost_mode is None:
        return parse_limits(inherit(cost_limit, own))
    unmoded = {key: Limit(limit.upper, lower=limit.lower, risk=limit.risk) for key, limit in own.items()}
    limits = parse_limits(unmoded if cost_limit is None else inherit(cost_limit, own, modes=False), cost_mode)
    return parse_limits(inherit(limits, own))


def _is_decided(result: Evaluation, confidence: float, is_last: bool) -> bool:
    """Whether to stop. Going on only in the hope of a lower mean would be rerunning until it passes."""
    if is_last or result.confirmed:
        return True
    for key, costs in result.episode_costs.items():
        if result.bound_basis[key] == ANY_VIOLATION and not any(costs):
            continue
        limit = Limit(
            None if math.isinf(upper := result.cost_limit[key]) else upper,
            lower=result.lower_limit.get(key),
            risk=result.risk.get(key),
        )
        for side in sides_of({key: limit}).values():
            measures, is_lower = side.measure(np.array(costs)), side.kind == "lower"
            # Nothing says how high a cost can go, so a lower limit is never clearly missed.
            least = -math.inf if is_lower else min(0.0, measures.min())
            bound = (result.cost_lower_bound if is_lower else result.cost_upper_bound)[key]
            cannot_be_confirmed = math.isinf(bound) or side.threshold <= least
            if cannot_be_confirmed or -mean_upper_bound(-measures, -least, confidence) > side.threshold:
                return True
    return False
