"""What is public stays so, and the reference pages say what the code does."""

import pytest
import reference

# Names may be added here. None may leave.
PUBLIC = {
    "lt": """Batches Jagged LongtailError Predictor Table clip_grad_norm_ compile export keys load
        save tables tabulate train""",
    "lt.admit": "Bloom Counter",
    "lt.distributed": "WorkQueue barrier shard",
    "lt.evict": "Capacity Idle SmallNorm",
    "lt.init": "Constant Normal Uniform",
    "lt.nn": """AdaptiveEmbedding BucketizedEmbedding DelimitedEmbeddingBag DynamicDimEmbedding
        Embedding EmbeddingBag EmbeddingBagCollection MultiHashEmbedding NumericEmbedding""",
    "lt.optim": "Adagrad AdagradDecay Adam AdamAsync AdamW FTRL RowwiseAdagrad SGD",
    "lt.storage": "Device Disk Mapped Memory Redis",
    "longtail.errors": """CheckpointError InvalidTypeError InvalidValueError LongtailError
        LongtailWarning NonFiniteGradientError StateError StorageError""",
    "longtail.models": "Inputs Linear Network Schema mlp",
}


def test_the_public_names_are_these():
    pinned = {f"{module}.{name}" for module, names in PUBLIC.items() for name in names.split()}
    assert set(reference.public_names()) == pinned


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_up_to_date(page):
    """It holds every signature, flag, key and default, so a change to one shows in its diff."""
    assert (reference.DOCS / page).read_text() == reference.PAGES[page](), "run `make docs`"
