"""Small features, rows and networks for the tests of the models, and networks of a user's own."""

import torch
from pydantic import TypeAdapter
from torch import nn

from longtail.config.tables import TableOptions
from longtail.data.features import FeatureSpec
from longtail.models import Inputs, Linear, Network
from longtail.models.recommender import Recommender
from longtail.models.schema import Task
from longtail.models.zoo import ZOO, ModelOptions

ON_HISTORIES = ["din", "dien", "bst"]
MULTI_TASK = ["mmoe", "esmm", "dbmtl", "simple_multitask", "ple"]
VARIANTS = {name: {"name": name} for name in ZOO} | {
    "dcnv2-stacked": {"name": "dcnv2", "structure": "stacked", "rank": 3},
    "masknet-serial": {"name": "masknet", "structure": "serial"},
    "din-unnormalised": {"name": "din", "softmax": False},
    "bst-deep": {"name": "bst", "blocks": 2, "heads": 5, "positions": 2},
    "dssm-in_batch": {"name": "dssm", "negatives": "in_batch"},
    "mmoe-deep": {"name": "mmoe", "experts": 3, "expert": [8, 6]},
    "own-module": {"name": "plain.zoo:PlainModule"},
    "own-network": {"name": "plain.zoo:OwnNetwork", "width": 5},
}

FEATURES = {
    "user_id": {"kind": "id"},
    "age": {"kind": "number", "mean": 3.0, "std": 1.0, "boundaries": [20, 40]},
    "item_id": {"kind": "id"},
    "category": {"kind": "id"},
    "item_history": {"kind": "id_list", "pooling": "sequence", "max_length": 9, "table": "item_id"},
    "category_history": {
        "kind": "id_list",
        "pooling": "sequence",
        "max_length": 9,
        "table": "category",
    },
    "tags": {"kind": "id_list", "pooling": "sqrtn", "weights": "tag_weights"},
    "time": {"kind": "timestamp"},
    "item_picture": {"kind": "vector", "size": 2},
    "item_by_category": {"kind": "cross", "columns": ["item_id", "category"]},
}
ROWS = {
    "user_id": [1, 2, 3, None, 1, 4],
    "age": [18, 25, None, 60, 18, 33],
    "item_id": ["a", "b", "c", "a", "d", "e"],
    "category": [1, 2, 1, 1, 3, 2],
    "item_history": [["b", "c", "e"], [], ["a"], ["e", "d", "b", "c"], ["a", "b"], ["c", "d"]],
    "category_history": [[2, 1, 2], [], [1], [2, 3, 2, 1], [1, 2], [1, 3]],
    "tags": [["x", "y"], ["y"], [], ["z"], ["x"], ["x", "z"]],
    "tag_weights": [[1.0, 2.0], [3.0], [], [1.0], [0.5], [1.0, 1.0]],
    "time": [1_700_000_000 + 50_000 * i for i in range(6)],
    "item_picture": [[0.1 * i, 1 - 0.3 * i] for i in range(6)],
    "click": [1, 0, 1, 1, 0, 1],
    "buy": [1, 0, 0, 1, 0, 0],
    "watch": [3.0, 0.0, 12.0, 7.0, 1.0, 5.0],
}


def tasks_for(settings):
    alone = settings.get("negatives") == "in_batch"
    return [Task("click")] if alone else [Task("click"), Task("buy")]


def recommender(settings, spec=FEATURES, tasks=None, **tables):
    torch.manual_seed(0)
    return Recommender(
        spec := FeatureSpec(features=spec),
        TypeAdapter(ModelOptions).validate_python(settings),
        TableOptions(**{"dim": 4, "init_std": 0.5} | tables).maker(spec, seed=0),
        tasks or tasks_for(settings),
    )


def randomised(net):
    """In evaluation mode, with no weight left at a value that would hide a mistake."""
    with torch.no_grad():
        for name, tensor in net.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 1.5)
            elif tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor) * (0.3 if tensor.ndim < 2 else 0.1))
    return net.eval()


def random_inputs(schema, lengths=(3, 0, 1, 4, 2)):
    rows, longest, counts = len(lengths), max(*lengths, 1), torch.tensor(lengths)
    real = (torch.arange(longest) < counts[:, None])[:, :, None]
    return Inputs(
        torch.randn(rows, len(schema.fields), schema.dim),
        torch.randn(rows, len(schema.wide), len(schema.tasks)),
        torch.randn(rows, len(schema.numbers)),
        tuple(torch.randn(rows, longest, schema.dim) * real for _ in schema.sequences),
        tuple(counts.clone() for _ in schema.sequences),
    )


class PlainModule(nn.Module):
    """Knows nothing of Longtail but the sizes."""

    def __init__(self, schema):
        super().__init__()
        self.first = nn.Linear(len(schema.flat), 8)
        self.middle = nn.Linear(8, 8)
        self.last = nn.Linear(8, len(schema.tasks))

    def forward(self, inputs):
        return self.last(self.middle(self.first(inputs.flat()).tanh()).tanh())


class OwnNetwork(Network):
    """Names its axes, takes a setting, and asks for all that there is."""

    uses_wide = uses_sequences = True

    def __init__(self, schema, width=8):
        super().__init__(schema)
        self.first = Linear(schema.flat + schema.cells(schema.sequences), width)
        self.last = Linear(width, schema.labels)

    def forward(self, inputs):
        x = torch.cat([inputs.flat(), *(sequence.sum(1) for sequence in inputs.sequences)], 1)
        return self.last(self.first(x).tanh()) + inputs.wide.sum(1)


class Permuting(nn.Module):
    """Moves the axes of 3-D and 4-D tensors, which some engines cannot do in bfloat16."""

    def __init__(self, schema):
        super().__init__()
        self.spread = nn.Linear(schema.dim, 6)
        self.last = nn.Linear(6 * len(schema.fields), len(schema.tasks))

    def forward(self, inputs):
        x = self.spread(inputs.embeddings).permute(0, 2, 1)
        return self.last(x.unflatten(1, (2, 3)).permute(0, 3, 2, 1).flatten(1))
