"""The `target` option as a model in the attack's input space."""

from typing import Any

from torch import Tensor

from ..tracing.anatomy import Anatomy
from ..tracing.call import Call
from ..tracing.model import Model


def target_model(target: Any, anatomy: Anatomy, call: Call) -> Model:
    """The target gets inputs as the user gives them to the attack."""

    def forward(points: Tensor) -> Any:
        points = call.to_user(points) if call.to_user else points
        return target(points) if callable(target) else target.predict(points.cpu().numpy())

    device = next((weight.device for weight in anatomy.parameters()), call.model.device)
    return Model(forward, target, device, call.model.batch_size)
