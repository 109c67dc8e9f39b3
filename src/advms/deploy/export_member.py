"""One member as an ONNX graph with a dynamic batch."""

import copy
import io
import warnings
from contextlib import redirect_stderr
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from advms.attacks.logits import exact_reader
from advms.errors import AdvmsError
from advms.models import describe_model
from advms.region import TINY
from advms.store.weights import unwrapped

if TYPE_CHECKING:
    from onnx import ModelProto

Traced = dict[object, Any]

_OPSET = 20
# Anything but 0 and 1, which torch.export would take for fixed sizes.
_TRACED_ROWS = 3


class PlainMember(nn.Module):
    """A CPU copy of a member that computes in float32, and gives logits of shape (N, classes) however it ends."""

    def __init__(self, member: nn.Module, probe: Tensor, number: int) -> None:
        super().__init__()
        self.number = number
        if any(isinstance(part, torch.jit.ScriptModule) for part in member.modules()):
            raise AdvmsError(f"Member {number} is TorchScript, which torch.export cannot read. Use the plain module.")
        self.member = copy.deepcopy(unwrapped(member)).to("cpu", torch.float32).eval().requires_grad_(False)
        reader, logits, _ = exact_reader(self.member, probe)
        # Not `logits`: a watched pass avoids torch's fused transformer layers, which round differently.
        if not torch.allclose(reader(probe), reader(probe)):
            raise AdvmsError(
                f"Member {number} is random in eval mode. It cannot be exported, because onnxruntime seeds its "
                "random numbers from the clock, which an attacker can guess."
            )
        self.gives_probabilities, self.classes = reader.gives_probabilities, logits.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        # len(x) would fix the batch's size in the graph, and some models change their input in place.
        output = self.member(x.clone()).float().reshape(x.shape[0], -1)
        if output.shape[1] == 1:
            output = torch.cat([1 - output if self.gives_probabilities else torch.zeros_like(output), output], dim=1)
        return output.clamp_min(TINY).log() if self.gives_probabilities else output

    def to_onnx(self, probe: Tensor, traced: Traced) -> "ModelProto":
        """Tracing takes most of the time, so members of one named architecture share a program through `traced`."""
        from onnxscript.optimizer import optimize

        state, architecture = self.state_dict(), describe_model(self.member)
        layout = [(tensor.shape, tensor.dtype) for tensor in state.values()]
        kind = architecture and repr((architecture, self.gives_probabilities, layout))
        try:
            # torch prints pages of partial graphs when tracing fails.
            with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
                program = traced[kind] if kind in traced else self._program(probe[:_TRACED_ROWS])
                program.apply_weights(state)
                model = optimize(program.model_proto)
        except Exception as error:  # Tracing fails with whatever the member's own code raises.
            raise AdvmsError(f"Member {self.number} cannot be written as ONNX: {_first_cause(error)}") from error
        if kind:
            traced[kind] = program
        return model

    def _program(self, x: Tensor) -> Any:
        # Optimising would merge the weights into constants of other names.
        return torch.onnx.export(self._captured(x), opset_version=_OPSET, optimize=False, verbose=False)

    def _captured(self, x: Tensor) -> torch.export.ExportedProgram:
        batch = ({0: torch.export.Dim.DYNAMIC},)
        try:
            return torch.export.export(self, (x,), dynamic_shapes=batch, strict=False)
        except Exception:
            # Strict tracing reads less Python, but only it keeps the batch dynamic through `x.view(len(x), -1)`.
            return torch.export.export(self, (x,), dynamic_shapes=batch, strict=True)


def _first_cause(error: BaseException) -> str:
    if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        return _first_cause(error.__cause__)
    return str(error).strip().partition("\n")[0] or type(error).__name__
