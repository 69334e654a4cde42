"""The methods that have a Python API of their own, and that `solve` does not accept by name."""

from outrider.methods.registry.specs import StandaloneSpec, index_by_name

STANDALONE_APIS = index_by_name(
    StandaloneSpec(
        "contextual-gap",
        "A kernel contextual bandit that minimizes simple regret.",
        "Deshmukh et al., 2019, Simple Regret Minimization for Contextual Bandits",
        "bandits.ContextualGap",
    ),
    StandaloneSpec(
        "parameterized-exploration",
        "Tunes a bandit's exploration schedule by simulating the remaining steps.",
        "Clifton et al., 2019, Parameterized Exploration",
        "bandits.ParameterizedExploration",
    ),
    StandaloneSpec(
        "tscl",
        "Samples the tasks with the highest learning progress, in a custom loop or in solve.",
        "Matiisen et al., 2017, Teacher-Student Curriculum Learning",
        "curricula",
    ),
    StandaloneSpec(
        "curious-ilqr",
        "Learns dynamics in a few episodes, and plans with a bonus for model uncertainty.",
        "Bechtle et al., 2019, Curious iLQR: Resolving Uncertainty in Model-based RL",
        "planning.curious_ilqr",
    ),
    StandaloneSpec(
        "program-search",
        "Synthesizes a program from examples, by tree search with counts shared by equal states.",
        "Carmon and Wolf, 2019, Improved Tree Search for Automatic Program Synthesis",
        "programs.train",
    ),
    StandaloneSpec(
        "play-lmp",
        "Learns to reach goals from unlabeled play data, through latent plans.",
        "Lynch et al., 2019, Learning Latent Plans from Play",
        "skills.play_lmp",
    ),
    StandaloneSpec(
        "journey",
        "Learns skills without reward, by discriminating whole trajectories. Our reconstruction.",
        "Binas et al., 2019, The Journey is the Reward",
        "skills.journey",
    ),
    StandaloneSpec(
        "hype",
        "Finds causal links between objects, and a skill for each. Omits the paper's vision.",
        "Chuck et al., 2019, Hypothesis-Driven Skill Discovery for Hierarchical Deep RL",
        "skills.hype",
    ),
    StandaloneSpec(
        "latent-exploration",
        "Learns a state encoder for any bonus from the rewards of earlier tasks.",
        "Vezzani et al., 2019, Learning latent state representation for speeding up exploration",
        "transfer.latent_encoder",
    ),
    StandaloneSpec(
        "costly-features",
        "Learns trees, monomials or polynomials, and evaluates fewer features with each task.",
        "Balcan et al., 2017, Lifelong Learning in Costly Feature Spaces",
        "transfer.CostlyFeatures",
    ),
    StandaloneSpec(
        "icql",
        "Independent Q-learners that explore through a central critic with an intrinsic reward.",
        "Boehmer et al., 2019, Exploration with Unreliable Intrinsic Reward in Multi-Agent RL",
        "teams.icql",
    ),
)
