import io
import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from shield_toys import FORCES, STATES, WALL, Cart, Flawed, cart_step, drive, past_the_wall, rush, taught, total
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecMonitor, VecNormalize

from sb3_constraints import ResidualShieldWrapper, Shield, VecResidualShield
from sb3_constraints.core.errors import ConstraintWarning
from sb3_constraints.shield.storage import ShieldStateError
from sb3_constraints.wrappers.shield_state import (
    boundary_source,
    check_shield_sees_masks,
    copy_shield,
    frozen_shield,
    get_shield_state,
    has_shield,
    set_shield_state,
    shield_problem,
    wrap_with_shield,
)


def stack(shared, n_envs, constraint=WALL):
    if shared:
        return VecNormalize(VecResidualShield(VecMonitor(DummyVecEnv([Cart] * n_envs)), constraint))
    return VecNormalize(DummyVecEnv([lambda: ResidualShieldWrapper(Cart(), constraint)] * n_envs))


def run(venv, steps):
    rng = np.random.default_rng(0)
    venv.seed(0)
    venv.reset()
    batches = [venv.step(np.array([rush(venv, rng) for _ in range(venv.num_envs)]))[3] for _ in range(steps)]
    return [info for infos in batches for info in infos]


@pytest.mark.parametrize("constraint", [WALL, past_the_wall, "termination"])
@pytest.mark.parametrize("duplicate", ["file", "deepcopy"])
def test_a_restored_shield_acts_and_goes_on_learning_exactly_as_the_original(constraint, duplicate, tmp_path):
    env = ResidualShieldWrapper(Cart(ends_at_wall=True), constraint, kappa=2)
    drive(env, 250)
    env.shield.save(tmp_path / "shield.npz")
    twin = ResidualShieldWrapper(Cart(ends_at_wall=True), constraint)
    twin.shield = Shield.load(tmp_path / "shield.npz") if duplicate == "file" else deepcopy(env.shield)
    np.testing.assert_equal(twin.shield.predictive.residuals.get_arrays(), env.shield.predictive.residuals.get_arrays())
    original = drive(env, 120, seed=1)
    np.testing.assert_equal(drive(twin, 120, seed=1), original)
    assert total(original, "shield_intervened") > 0


@pytest.mark.parametrize(
    "saved, restored", [((True, 3), (False, 2)), ((False, 3), (True, 2)), ((False, 1), (False, 2))]
)
def test_state_moves_between_forms_and_sizes_and_loses_no_data(saved, restored):
    source, target = stack(*saved), stack(*restored)
    run(source, 70)
    set_shield_state(target, get_shield_state(source))
    shield = target.venv.shield if restored[0] else target.get_attr("shield")[-1]
    assert len(shield.transitions()[1]) == 70 * saved[1]
    with frozen_shield(target):
        infos = run(target, 70)
    assert total(infos, "hit") == 0 and infos[0]["shield_feasible"] == 1


def test_state_reaches_subprocesses_and_a_refusal_leaves_them_alive():
    venv = SubprocVecEnv([lambda: ResidualShieldWrapper(Cart(), lambda obs: obs[0] - 1)] * 2, start_method="fork")
    try:
        with pytest.raises(ShieldStateError, match="differs"):
            set_shield_state(venv, taught({0: (None, 2.0)}).get_state())
        set_shield_state(venv, taught(past_the_wall).get_state())
        with frozen_shield(venv):
            assert total(run(venv, 60), "hit") == 0
        assert len(copy_shield(venv).transitions()[1]) == 120
    finally:
        venv.close()


@pytest.mark.parametrize("shared", [False, True])
def test_freezing_is_undone_even_after_an_error(shared):
    venv = stack(shared, 2)
    shields = [venv.venv.shield] if shared else venv.get_attr("shield")
    shields[-1].training = shared
    before = [shield.training for shield in shields]
    with pytest.raises(KeyError), frozen_shield(venv):
        assert not any(shield.training for shield in shields)
        raise KeyError
    assert [shield.training for shield in shields] == before and has_shield(venv)


def test_an_env_without_a_shield():
    venv = VecNormalize(DummyVecEnv([Cart]))
    with frozen_shield(venv):
        assert not has_shield(venv) and get_shield_state(venv) is None
    with pytest.raises(ShieldStateError, match="wrap_with_shield"):
        set_shield_state(venv, taught().get_state())


@pytest.mark.parametrize("shared", [False, True])
def test_what_a_stack_tells_of_its_shield(shared):
    sources = [boundary_source(stack(shared, 2, constraint)) for constraint in (WALL, None, "termination")]
    assert sources == [None, "cost", "termination"]
    venv = stack(shared, 2)
    with frozen_shield(venv), pytest.warns(ConstraintWarning, match="turned off before"):
        assert total(run(venv, 1), "shield_feasible") == 0 and "unchecked" in shield_problem(venv)
    run(venv, 60)
    assert shield_problem(venv) is None


def test_an_adapter_with_no_has_attr():
    class Pool:
        num_envs, render_mode, observation_space, action_space = 2, None, STATES, gym.spaces.Discrete(2)

    class Adapter(VecEnvWrapper):
        reset = step_wait = None

        def get_attr(self, name, indices=None):
            return [getattr(self.venv, name)] * 2

    venv = Adapter(Pool())
    check_shield_sees_masks(venv)
    assert not has_shield(venv) and boundary_source(venv) is None and has_shield(VecResidualShield(venv, WALL))


def test_wrapping_a_fresh_env_asks_only_for_what_a_file_cannot_hold():
    state = taught(lambda obs: obs[0] - 1).get_state()
    with pytest.raises(ShieldStateError, match="constraint="):
        wrap_with_shield(Cart(), state)
    assert total(drive(wrap_with_shield(Cart(), state, lambda obs: obs[0] - 1), 60), "hit") == 0
    assert total(run(wrap_with_shield(DummyVecEnv([Cart] * 2), taught(past_the_wall).get_state()), 60), "hit") == 0
    state = Shield(STATES, FORCES, WALL, model=lambda obs, action: cart_step(obs, action)).get_state()
    with pytest.raises(ShieldStateError, match="model="):
        Shield.from_state(state)
    assert Shield.from_state(state, model=cart_step).filter([0, 0], [0]).feasible


@pytest.mark.parametrize(
    "saved, other",
    [
        (WALL, {0: (None, 1.5)}),
        ([WALL, {1: (-9, 9)}], WALL),
        (WALL, None),
        (None, "termination"),
        (lambda obs: obs[0] - 1, lambda obs: obs[0] - 1.01),
    ],
)
def test_another_constraint_is_refused(saved, other):
    state = (taught(saved) if saved else Shield(STATES, FORCES)).get_state()
    with pytest.raises(ShieldStateError, match="differs"):
        set_shield_state(stack(True, 1, other), state)


def test_other_spaces_are_refused():
    with pytest.raises(ShieldStateError, match="observation_space"):
        wrap_with_shield(gym.make("Pendulum-v1"), taught().get_state())
    with pytest.raises(ShieldStateError, match="action_space"):
        ResidualShieldWrapper(Cart(discrete=True), WALL).shield.set_state(taught().get_state())


def test_damage_is_reported_or_harmless():
    shield, rng, reported = taught(), np.random.default_rng(0), 0
    state, expected = shield.get_state(), shield.predict([0.1, 0.2], [0.3])
    for broken in (b"", b"text", state[: len(state) // 2]):
        with pytest.raises(ShieldStateError, match="damaged"):
            Shield.from_state(broken)
    for place in [*rng.integers(len(state), size=40), *(len(state) - rng.integers(1, 2000, size=60))]:
        try:
            restored = Shield.from_state(state[:place] + bytes([state[place] ^ 0x10]) + state[place + 1 :])
        except ShieldStateError:
            reported += 1
        else:  # the byte was one that a zip does not use
            np.testing.assert_equal(restored.predict([0.1, 0.2], [0.3]), expected)
    assert reported > 40


def test_the_file_holds_no_pickle_and_a_later_version_is_refused():
    arrays = dict(np.load(io.BytesIO(taught(past_the_wall).get_state()), allow_pickle=False))
    header = {**json.loads(arrays["header"].tobytes()), "version": 99}
    np.savez(buffer := io.BytesIO(), **{**arrays, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(ShieldStateError, match="newer"):
        Shield.from_state(buffer.getvalue())


@pytest.mark.parametrize("name, discrete", [("shield", False), ("shield-learned", True)])
def test_a_shield_of_format_1_opens_whole_and_protects(name, discrete):
    state = (Path(__file__).parents[1] / f"data/format-1/{name}.npz").read_bytes()
    env = wrap_with_shield(Cart(discrete), state)
    env.shield.training = False
    assert env.shield.options.kappa == 3 and len(env.shield.transitions()[1]) == 400
    action = 1 if discrete else [0.3]
    np.testing.assert_allclose(env.shield.predict([0.2, 0.5], action), cart_step([0.2, 0.5], np.ravel(action)), 1e-4)
    infos = drive(env, 180)
    assert total(infos, "hit") == 0 < total(infos, "shield_intervened") and infos[0]["shield_feasible"]


def test_a_shield_of_format_2_opens_with_its_history_and_protects():
    env = wrap_with_shield(Flawed(delay=2), (Path(__file__).parents[1] / "data/format-2/shield.npz").read_bytes())
    env.shield.training = False
    assert env.shield.options.headroom == 0.3 and len(env.shield.transitions()[1]) == 400
    infos = drive(env, 180)
    assert total(infos, "hit") == 0 < total(infos, "shield_intervened") and infos[0]["shield_feasible"]


def test_an_interrupted_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "shield.npz"
    taught().save(path)
    earlier = path.read_bytes()

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        taught(kappa=1).save(path)
    assert path.read_bytes() == earlier and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "code, unwanted",
    [
        ("import sb3_constraints.wrappers.shield_state", {"scipy", "daqp", "numba"}),
        (
            "from sb3_constraints import Shield; assert Shield.load('shield.npz').filter([0.9, 0.5], [1]).intervened",
            {"torch", "stable_baselines3"},
        ),
    ],
)
def test_imports_stay_light(code, unwanted, tmp_path: Path):
    taught().save(tmp_path / "shield.npz")
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not unwanted & set(subprocess.check_output(command, cwd=tmp_path, text=True).split())
