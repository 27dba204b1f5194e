"""The shield's tuning constants. None has a unit: h is measured in *depths*, the usual distance from its boundary."""

# When the slow model is refitted, and on what
CAPACITY = 20_000  # stored transitions
REFIT_GROWTH = 0.2  # refit when the data has grown by this share,
LONGEST_WAIT = 2000  # or by this many transitions,
LONGEST_WAIT_UNFITTED = 100  # or by this many while there is no model
ACCURATE, REFIT_GROWTH_IF_ACCURATE = 0.02, 1.0  # while the residual is below the first, the second share counts
SAMPLE_SIZE = 4096  # transitions in an online refit
ONLINE_STEPS, LOG_STEPS = 800, 4000  # the most gradient steps in an online refit, and those of `Shield.fit`

# When it says that it is not protecting
PATIENCE = 1000  # steps in each stretch that is judged
TROUBLE = 0.4  # share of them that must be infeasible
DOUBT = 0.7  # running share of infeasible steps from which a learned boundary is doubted
DOUBT_RATE = 0.005  # weight of the newest step in that share
POOR_RESIDUAL = 0.3  # the residual from which the model is blamed

# The slow model
BATCH_SIZE, LEARNING_RATE = 64, 5e-3
WEIGHT_DECAY = 0.08  # cuts the error in states never visited to a third
RIDGE = 1e-6  # penalty on the line's slopes, for inputs of spread 1
MIN_EXCITATION = 0.01  # spread of the controls that the state must leave unexplained
N_ANCHORS = 32  # visited states at which h and the model are probed
EXACT = 1e-3  # an error of this share of a typical step counts as none
CURVED = 0.03  # share of the line's error variance that nonlinear features must explain for the network to be used
CURVED_WITH_HISTORY = 0.2  # the same with a history, among whose many inputs a network finds more noise to fit
COVERED = 1.5  # the data covers points up to this many times as far out as its farthest

# The history
CHANGE_LAGS, CONTROL_LAGS = 8, 12  # the most steps remembered one by one
FADING, FADING_STAGES = 0.75, 3  # share that a fading mean keeps at each step, and how many are chained
LARGEST_MEMORY = 160  # numbers remembered of the changes, and of the controls
RECHOOSE_GROWTH = 0.4  # it is chosen again when the data has grown by this share
HISTORY_TOLERANCE = 0.02  # gain in the log variance of the errors that more history must bring
LEAST_GAIN = 0.1  # history counts for an entry if it explains this share of its error variance,
CURVE_SHARE = 2.0  # and this many times what nonlinear features do

# When a model may overrule the policy
SIGNIFICANT = 4.0  # standard errors by which the actions' effect must stand out
SHARP = 0.05  # a model is sharp if its error in h is at most this share of what the actions in its data did
SHARP_EXCITATION = 0.06  # less variety in an action than this may be a controller's answer to what is hidden
PROBATION = 30  # new steps in a row on which a model must be sharp to be trusted for good
WELL_FED, WELL_EXCITED = 300, 0.25  # transitions, and their controls' own spread, that earn any model trust
BARELY_EXCITED = 0.15  # with less, a model that an override has refuted waits for the first violation
TRIAL_EPISODES, TRIAL_BACKOFF = 20, 10  # violating episodes that end a trial; how much longer each pause after one is
# How many times rarer a learned boundary must make violations, if most episodes still have one. Putting a fall off
# is worth little, since a learner that leans on the shield learns more slowly.
TRIAL_GAINS = {"cost": 2.0, "termination": 10.0}

# When the action range is narrowed. A miss is a violation that the model had ruled out a step before.
RULED_OUT = 1.5  # error levels by which its prediction must have been inside
TOLERATED_MISSES, MISSES_AT_ONCE = 1 / 400, 3.0  # a step, and how many more than that start it
THROTTLE_STEP, LEAST_THROTTLE = 0.75, 0.1  # the share of the range that each miss then leaves, and that all do
THROTTLE_RECOVERY = 2e-5  # by which it widens at each step of training
SAFE_AT_REST = 0.75  # share of the states from which doing nothing must be safe

# The fast correction. An error's usual size is its running level, or the fit's error if that is more.
LEVEL_RATE = 0.07  # weight of the newest error in the level
GLITCH = 10.0  # an error of this many typical steps is taken for a sensor fault
CLIP = 3.0  # an error counts as at most this many usual sizes, or one typical step if that is more
SURPRISING = 4.0  # usual sizes from which a change of dynamics is suspected
INITIAL_VARIANCE, LARGEST_VARIANCE = 0.03, 10.0  # of the correction, relative to that of the error
STEADY_DRIFT, LOCAL_DRIFT = 1e-3, 0.6  # variance gained at each step: always, and where the slow model is poor
VISIBLE = 2.0  # errors of the fit from which an action's effect on an entry is tracked in full
# While only one action has been tried, weaker actuators and a push look alike. A constant feature below 1 blames
# the actuators, which is the safer guess: a push would mean that the opposite action had grown stronger.
CONSTANT_FEATURE = 0.35

# A learned boundary
N_FACES = 4  # outputs of the classifier
BOUNDARY_LEARNING_RATE, BOUNDARY_WEIGHT_DECAY = 1e-2, 0.05
CAUTION = 0.1  # the boundary is uncertain, so it is moved this share of the way towards the safest states
FORESEEN = 0.7  # share of the terminations that the model must see coming, a step before
MIN_ACCURACY = 0.7  # balanced accuracy below which the classifier is not used

# The horizon
LONGEST_HORIZON, USEFUL_HORIZON = 64, 20  # steps: at most, and what even a poor model is granted
LARGEST_GROWTH = 200.0  # of an uncorrected error over the horizon
KNOT_RATIO = 1.3  # of the steps ahead at which h is checked, from one to the next
EFFORT = 0.04  # feedback uses the whole action range on a deviation of √EFFORT depths

# Caution, in depths
WIDEST_MARGIN, WIDEST_STANDOFF = 0.5, 0.6
LEAST_STANDOFF = 0.008  # kept with no headroom too, for errors too slow and small to show in one step
CLEARANCE = 0.2  # the least room for a push of one full action
GAIN_ERROR = 2.5  # the error in the actuators' gain that there is room for, in units of the headroom
APPROACH = 1.4  # how many such errors of a full action the approach begins to slow down at
CREEP = 0.95  # share of the distance that a step must then leave, where the shield can answer in one step
ESTIMATION_STEPS = 4  # by which a model with a history is slower to see a push
NOTICEABLE = 0.3  # an action shows once it has moved h by this share of the model's error
# Shares of its later effect from which it can steer h, and from which it can answer a push. A fit smears a delay.
BEGUN, ARRIVED = 0.005, 0.03
FUNNEL = (0.2, 0.4)  # kept at the end of a plan: with a horizon that is long enough, and with one cut short
# The share of the action range that a plan holds back at the default headroom, near its start and near its end
RESERVE_IF_DIRECT, RESERVE_IF_INERT = (0.5, 0.0), (0.6, 0.6)
STEADY_RESERVE = 0.5  # the part of it that is held back with no headroom too
PLANNED_RATE = 0.7  # the share of an ActionRate that a plan may use

# The quadratic program
ONE_STEP_ITERATIONS, PLAN_ITERATIONS = 30, 3  # programs in one env step, with a horizon of 1 and with a longer one
FIRST_TOLERANCE, LAST_TOLERANCE = 2e-4, 0.02  # how far inside to aim, to absorb the error of linearising
PLAN_WEIGHT = 1e-4  # of a change to a later control, where the first has 1
FIRST_SLACK_WEIGHT, LATER_SLACK_WEIGHT = 1e6, 1e4
ACTION_SLACK_WEIGHT = 1e7  # constraints on the action win
ACTION_TOLERANCE = 0.01  # by which a later control of a plan may break them
CLEAR, CLEAR_STEPS = -0.2, 8  # while every excess is below the first, the gradients of h serve for this many steps
NEGLIGIBLE = 2e-3  # a change of the first control that only the plan's small weight has caused
