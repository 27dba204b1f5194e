"""Run an exported bundle in a plain control loop, with neither torch nor Stable-Baselines3 loaded.

From this folder, after training on cart.yml:

    sb3-constraints export logs/lagrangian_ppo/Cart-v0_1 -o bundle
    python control_loop.py bundle
"""

import sys

from cart import Cart

from sb3_constraints import Controller

controller = Controller.load(sys.argv[1])

cart = Cart(drag=0.25)  # stands for your sensors and motors
obs, _ = cart.reset(seed=0)
controller.reset()
corrections = 0
for _ in range(50):
    obs, *_ = cart.step(controller.act(obs))
    corrections += controller.last_result.intervened
violations = controller.violations + controller.shield.violates(obs)  # `act` has not seen the last one

print(f"final speed {obs[0]:.2f}, {corrections} corrections, {violations} violations")
