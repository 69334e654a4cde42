"""The modifiers that follow a method's name, as in `dqn+her` or `ppo+rnd`."""

from outrider.methods.registry.specs import BonusSpec, ModifierSpec, index_by_name

BONUSES = index_by_name(
    BonusSpec(
        "counts",
        "Bonus: hashed visit counts over the whole run.",
        "Tang et al., 2017, #Exploration: A Study of Count-Based Exploration",
        "bonuses.counts:Counts",
        has_stable_scale=True,
    ),
    BonusSpec(
        "cts",
        "Bonus: pseudo-counts from a context tree for each pixel.",
        "Bellemare et al., 2016, Unifying Count-Based Exploration and Intrinsic Motivation",
        "bonuses.cts:CTS",
    ),
    BonusSpec(
        "pixelcnn",
        "Bonus: pseudo-counts from a small neural density model.",
        "Ostrovski et al., 2017, Count-Based Exploration with Neural Density Models",
        "bonuses.pixel_cnn:PixelCNN",
    ),
    BonusSpec(
        "rnd",
        "Bonus: the error in predicting the output of a fixed random network.",
        "Burda et al., 2019, Exploration by Random Network Distillation",
        "bonuses.rnd:RND",
    ),
    BonusSpec(
        "icm",
        "Bonus: the prediction error of a forward model on inverse-dynamics features.",
        "Pathak et al., 2017, Curiosity-driven Exploration by Self-supervised Prediction",
        "bonuses.dynamics:ICM",
    ),
    BonusSpec(
        "disagreement",
        "Bonus: the variance of an ensemble of forward models.",
        "Pathak et al., 2019, Self-Supervised Exploration via Disagreement",
        "bonuses.dynamics:Disagreement",
    ),
    BonusSpec(
        "re3",
        "Bonus: distance from the nearest earlier states, in a random embedding.",
        "Seo et al., 2021, State Entropy Maximization with Random Encoders",
        "bonuses.re3:RE3",
    ),
    BonusSpec(
        "sfc",
        "Bonus: the change in successor features, which peaks at bottleneck states.",
        "Zhang et al., 2019, Scheduled Intrinsic Drive",
        "bonuses.successor_features:SuccessorFeatureControl",
    ),
    BonusSpec(
        "episodic",
        "Bonus: the first visit to a state in each episode.",
        "Henaff et al., 2023, A Study of Global and Episodic Bonuses for Exploration",
        "bonuses.counts:EpisodicCounts",
        has_stable_scale=True,
    ),
    BonusSpec(
        "e3b",
        "Bonus: the Mahalanobis distance under the covariance of the episode's embeddings.",
        "Henaff et al., 2022, Exploration via Elliptical Episodic Bonuses",
        "bonuses.e3b:Elliptical",
    ),
    BonusSpec(
        "ride",
        "Bonus: the change in a learned embedding, scaled down by the episodic visit count.",
        "Raileanu and Rocktäschel, 2020, RIDE: Rewarding Impact-Driven Exploration",
        "methods.bonuses:make_ride",
    ),
    BonusSpec(
        "noveld",
        "Bonus: the increase in RND's error, on a state's first visit in the episode.",
        "Zhang et al., 2021, NovelD: A Simple yet Effective Exploration Criterion",
        "methods.bonuses:make_noveld",
    ),
    BonusSpec(
        "etd",
        "Bonus: the learned temporal distance from the episode's earlier states.",
        "Jiang et al., 2025, Episodic Novelty Through Temporal Distance",
        "bonuses.etd:ETD",
        learns_distance=True,
    ),
    BonusSpec(
        "ngu",
        "Bonus: distance from the episode's nearest states, multiplied by lifelong novelty.",
        "Badia et al., 2020, Never Give Up: Learning Directed Exploration Strategies",
        "bonuses.ngu:NeverGiveUp",
    ),
)

MODIFIERS = index_by_name(
    ModifierSpec(
        "her",
        "Relabels transitions with achieved goals. For off-policy learners on goal dictionaries.",
        "Andrychowicz et al., 2017, Hindsight Experience Replay",
        "methods.off_policy:apply_her",
        learners=("dqn", "sac"),
    ),
    ModifierSpec(
        "recurrent",
        "Adds a GRU to ppo, for partially observable tasks.",
        "Cho et al., 2014, Learning Phrase Representations using RNN Encoder-Decoder",
        "methods.on_policy:apply_recurrence",
        is_recurrent=True,
    ),
    ModifierSpec(
        "noisy",
        "Replaces epsilon-greedy with learned noise in dqn's weights.",
        "Fortunato et al., 2018, Noisy Networks for Exploration",
        "methods.value_based:apply_noisy_nets",
        learners=("dqn",),
    ),
    ModifierSpec(
        "parameter-noise",
        "Replaces epsilon-greedy with noise in dqn's weights that is resampled per episode.",
        "Plappert et al., 2018, Parameter Space Noise for Exploration",
        "methods.value_based:apply_parameter_noise",
        learners=("dqn",),
    ),
    ModifierSpec(
        "boltzmann",
        "Replaces epsilon-greedy with a softmax over dqn's action values.",
        "Sutton and Barto, 2018, Reinforcement Learning: An Introduction",
        "methods.value_based:apply_boltzmann",
        learners=("dqn",),
    ),
    ModifierSpec(
        "epsilon",
        "Replaces rainbow's weight noise with epsilon-greedy.",
        "Horgan et al., 2018, Distributed Prioritized Experience Replay",
        "methods.value_based:apply_epsilon_greedy",
        learners=("rainbow",),
    ),
    *BONUSES.values(),
)
