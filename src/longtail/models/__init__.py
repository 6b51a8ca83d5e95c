"""The models. To add one, write its file and add its options to `ModelOptions`."""

from typing import Annotated

from pydantic import Field

from longtail.models.deepfm import DeepFMOptions
from longtail.models.dlrm import DLRMOptions

ModelOptions = Annotated[DeepFMOptions | DLRMOptions, Field(discriminator="name")]
