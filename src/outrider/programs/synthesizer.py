"""Program synthesis by network-guided tree search (Carmon and Wolf, 2019)."""

import dataclasses
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from os import PathLike
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from outrider.bonuses.networks import MLP
from outrider.core.compilation import jit
from outrider.core.errors import OutriderError
from outrider.core.interfaces import Component
from outrider.core.types import ArrayLike
from outrider.core.validation import NonNegativeInt, PositiveFloat, PositiveInt, check_value
from outrider.networks.distributions import select_by_index
from outrider.networks.layers import GRU, Linear
from outrider.networks.supervised import fit_supervised, sample_indices
from outrider.programs.language import Language, MemoizingInterpreter
from outrider.programs.training_data import generate_programs, prune_program
from outrider.programs.tree_search import (
    Node,
    SearchGenerator,
    SearchTree,
    run_beam_search,
    run_count_search,
)
from outrider.storage import checkpoint

Examples = Sequence[tuple[Any, Any]]
SearchStrategy = Literal["shared-counts", "node-counts", "beam"]

_SEARCH_BATCH_SIZE = 16  # concurrent searches per network call


class SynthesizerConfig(Component):
    """Settings of `train`.

    Attributes:
        length: Maximum number of statements in a program.
        programs: Number of random training programs.
        examples: Input-output examples per training program.
        prune: Whether to replace training programs with shorter ones that have the same outputs.
        encoder: Whether a GRU encodes the preceding statements for the network.
        width: Hidden layer size.
        gru_size: Size of the hidden state of the statement encoder.
        updates: Number of gradient steps.
        batch_size: Programs per gradient step.
        learning_rate: Learning rate of the optimizer.
        seed: Random seed.
    """

    length: PositiveInt = 6
    programs: PositiveInt = 5000
    examples: PositiveInt = 5
    prune: bool = True
    encoder: bool = True
    width: PositiveInt = 64
    gru_size: PositiveInt = 32
    updates: PositiveInt = 1500
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 5e-3
    seed: NonNegativeInt = 0


class GuideNetwork(eqx.Module):
    feature_mean: ArrayLike
    feature_std: ArrayLike
    example_encoder: MLP
    statement_embedding: Linear
    gru: GRU | None
    head: MLP

    def __init__(
        self, features: np.ndarray, operation_count: int, config: SynthesizerConfig
    ) -> None:
        rng, width = np.random.default_rng(config.seed), config.width
        self.feature_mean, self.feature_std = features.mean(0), features.std(0) + np.float32(1e-3)
        self.example_encoder = MLP(3 * features.shape[1], width, width, rng)
        self.statement_embedding = Linear(operation_count, config.gru_size, rng)
        self.gru = GRU(config.gru_size, rng) if config.encoder else None
        self.head = MLP(width + config.gru_size, width, operation_count, rng)

    def __call__(
        self,
        hidden: Array,
        previous_operation: Array,
        current_features: Array,
        target_features: Array,
    ) -> tuple[Array, Array]:
        """Return the next statement's log probabilities and the GRU's final hidden state.

        `previous_operation` is [time, batch], with -1 at the start of a program. `current_features`
        and `target_features` are [time, batch, examples, features].
        """
        mean, std = jax.lax.stop_gradient((self.feature_mean, self.feature_std))
        inputs = (
            (current_features - mean) / std,
            (target_features - mean) / std,
            jnp.sign(target_features - current_features),
        )
        example_embeddings = self.example_encoder(*(x.clip(-5, 5) for x in inputs))
        example_embedding = jax.nn.relu(example_embeddings).mean(-2)
        hidden_states = jnp.zeros((*previous_operation.shape, hidden.shape[-1]))
        if self.gru:
            statement_embeddings = self.statement_embedding(
                jax.nn.one_hot(previous_operation, len(self.statement_embedding.weight))
            )
            hidden_states = self.gru(hidden, statement_embeddings, previous_operation < 0)
        return jax.nn.log_softmax(self.head(example_embedding, hidden_states)), hidden_states[-1]


class Synthesiser:
    """Searches for programs in one language, guided by a trained network. `train` creates it."""

    def __init__(
        self, language: Language, config: SynthesizerConfig, network: GuideNetwork
    ) -> None:
        self.language, self._config = language, config
        self._leaves, structure = jax.tree.flatten(jax.device_put(network))
        self._network = jit(lambda leaves, *inputs: jax.tree.unflatten(structure, leaves)(*inputs))

    def solve(
        self, examples: Examples, budget: int = 2000, search: SearchStrategy = "shared-counts"
    ) -> list[str] | None:
        """Search for a program that satisfies every example.

        Args:
            examples: (input, output) pairs.
            budget: Maximum number of statements to execute.
            search: "shared-counts" shares visit counts between nodes with equal values,
                "node-counts" counts per node, and "beam" is beam search.

        Returns:
            The program's operation names, or None if none is found within `budget`.
        """
        return self.solve_all([examples], budget, search)[0]

    def solve_all(
        self,
        problems: Sequence[Examples],
        budget: int = 2000,
        search: SearchStrategy = "shared-counts",
    ) -> list[list[str] | None]:
        """Solve several problems with batched network calls, which is faster than `solve` on each.

        Args:
            problems: One list of (input, output) pairs per problem.
            budget: Maximum number of statements to execute per problem.
            search: The search strategy, as in `solve`.

        Returns:
            One program or None per problem.
        """
        check_value("budget", budget, PositiveInt)
        check_value("search", search, SearchStrategy)
        trees = [self._create_tree(examples, budget) for examples in problems]
        for example_count in {len(tree.target) for tree in trees}:
            self._run_searches(
                [tree for tree in trees if len(tree.target) == example_count], search
            )
        operation_names = [*self.language.operations]
        return [
            None if tree.solution is None else [operation_names[index] for index in tree.solution]
            for tree in trees
        ]

    def save(self, path: str | PathLike[str]) -> None:
        """Save the network, the settings and the operation names to the file `path`."""
        header = {
            "operations": [*self.language.operations],
            "settings": dataclasses.asdict(self._config),
        }
        checkpoint.save_arrays(path, "synthesiser", self._leaves, header)

    @classmethod
    def load(cls, path: str | PathLike[str], language: Language) -> Synthesiser:
        """Load a file that `save` wrote.

        Args:
            path: The file to read.
            language: The training language. It is required because the file contains no code.
        """
        with closing(checkpoint.CheckpointReader(path, "synthesiser")) as reader:
            if (operation_names := reader.header["operations"]) != [*language.operations]:
                raise OutriderError(
                    f"{path} was trained for the operations {operation_names}, in that order."
                )
            config = SynthesizerConfig.from_settings(**reader.header["settings"])
            interpreter = MemoizingInterpreter(language)
            sample_features = interpreter.get_features(
                interpreter.intern_value(language.sample(np.random.default_rng(0)))
            )
            leaves, structure = jax.tree.flatten(
                GuideNetwork(sample_features[None], len(operation_names), config)
            )
            return cls(language, config, jax.tree.unflatten(structure, reader.read_like(leaves)))

    def _create_tree(self, examples: Examples, budget: int) -> SearchTree:
        pairs = [*examples] if np.iterable(examples) else []
        is_pair = [isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs]
        if not (pairs and all(is_pair)):
            raise OutriderError(
                f"examples must be a list of (input, output) pairs, got {examples!r:.60}."
            )
        interpreter = MemoizingInterpreter(self.language)
        initial_state, target = (
            tuple(map(interpreter.intern_value, values)) for values in zip(*pairs, strict=True)
        )
        root = Node(initial_state, (), np.zeros(self._config.gru_size, np.float32))
        solution = () if initial_state == target else None
        return SearchTree(interpreter, root, target, self._config.length, budget, solution)

    def _run_searches(self, trees: list[SearchTree], search: SearchStrategy) -> None:
        def start_search(tree: SearchTree) -> SearchGenerator:
            if search == "beam":
                return run_beam_search(tree)
            return run_count_search(tree, should_share_counts=search == "shared-counts")

        batch_size = min(len(trees), _SEARCH_BATCH_SIZE)
        queue = ((tree, start_search(tree)) for tree in trees)
        running = [*islice(queue, batch_size)]
        while running:
            requests = []
            for tree, generator in running:
                if node := next(generator, None):
                    requests.append((tree, generator, node))
            if requests:
                self._evaluate_nodes([(tree, node) for tree, _, node in requests], batch_size)
            running = [(tree, generator) for tree, generator, _ in requests]
            running += islice(queue, batch_size - len(requests))

    def _evaluate_nodes(self, requests: list[tuple[SearchTree, Node]], batch_size: int) -> None:
        padded_requests = requests + requests[:1] * (batch_size - len(requests))
        hidden = np.array([node.hidden for _, node in padded_requests])
        previous_operations = np.array(
            [[node.program[-1] if node.program else -1 for _, node in padded_requests]], np.int32
        )
        features = np.array([tree.get_features(node) for tree, node in padded_requests])
        log_probabilities, hidden = self._network(
            self._leaves, hidden, previous_operations, *np.split(features[None], 2, 2)
        )
        for (_, node), priors, hidden_state in zip(
            requests, np.exp(log_probabilities)[0], np.asarray(hidden), strict=False
        ):
            node.priors, node.hidden = priors.tolist(), hidden_state


def train(language: Language, **settings: Any) -> Synthesiser:
    """Train a network on random programs to predict the next statement.

    Args:
        language: The language to synthesize programs in.
        **settings: Fields of `SynthesizerConfig`.

    Returns:
        A synthesizer that uses the trained network.
    """
    check_value("language", language, Language)
    config = SynthesizerConfig.from_settings(**settings)
    interpreter = MemoizingInterpreter(language)
    length, rng = config.length, np.random.default_rng(config.seed)
    programs = np.full((config.programs, length + 1), -1, np.int32)
    states = np.zeros((*programs.shape, config.examples), int)
    generated_programs = generate_programs(interpreter, length, config.examples, rng)
    for index, training_program in enumerate(islice(generated_programs, config.programs)):
        program, trace = (
            prune_program(interpreter, training_program) if config.prune else training_program
        )
        programs[index, 1 : len(trace)] = program
        states[index] = trace + trace[-1:] * (length - len(program))
    value_ids, feature_indices = np.unique(states, return_inverse=True)
    features = np.array([interpreter.get_features(value_id) for value_id in value_ids.tolist()])

    def compute_loss(network: GuideNetwork, data: tuple[Array, Array, Array], key: Array) -> Array:
        programs, feature_indices, features = data
        indices = sample_indices(key, config.batch_size, config.programs)
        program = programs[indices].T
        trace_features = features[feature_indices[indices].swapaxes(0, 1)]
        target_features = jnp.broadcast_to(trace_features[-1], trace_features[:-1].shape)
        log_probabilities, _ = network(
            jnp.zeros((config.batch_size, config.gru_size)),
            program[:-1],
            trace_features[:-1],
            target_features,
        )
        return -select_by_index(log_probabilities, program[1:]).sum() / (program >= 0).sum()

    network = GuideNetwork(features, len(language.operations), config)
    data = programs, feature_indices.astype(np.int32), features
    network = fit_supervised(
        compute_loss, network, data, config.updates, config.learning_rate, config.seed
    )
    return Synthesiser(language, config, network)
