"""Run an exported bundle in a plain control loop, with neither torch nor Stable-Baselines3 loaded.

From this folder, after training on cart.yml:

    sb3-constraints export logs/lagrangian_ppo/Cart-v0_1 -o bundle
    python control_loop.py bundle
"""

import json
import sys
from pathlib import Path

import onnxruntime
from cart import Cart

from sb3_constraints import Shield

bundle = Path(sys.argv[1])
manifest = json.loads((bundle / "bundle.json").read_text())
policy = onnxruntime.InferenceSession(bundle / manifest["policy"])
shield = Shield.load(bundle / manifest["shield"])
shield.training = False  # keep the model that was evaluated; its errors are still tracked

cart = Cart(drag=0.25)  # stands for your sensors and motors
obs, _ = cart.reset(seed=0)
corrections = violations = 0
for _ in range(50):
    proposed = policy.run(["action"], {"obs": obs[None]})[0][0]
    checked = shield.filter(obs, proposed)
    next_obs, *_ = cart.step(checked.action)
    violations += shield.observe(obs, checked.action, next_obs)
    corrections += checked.intervened
    obs = next_obs

print(f"final speed {obs[0]:.2f}, {corrections} corrections, {violations} violations")
