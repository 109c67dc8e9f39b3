"""Train a pool of adversarially trained classifiers, answer with a random member, and audit the result."""

from importlib import import_module
from typing import TYPE_CHECKING

from advms.version import __version__ as __version__

if TYPE_CHECKING:
    from advms.attacks.presets import Attack as Attack
    from advms.attacks.run import attack as attack
    from advms.columns import TableSchema as TableSchema
    from advms.data.dataset import Data as Data
    from advms.data.dataset import Split as Split
    from advms.data.loading import load_data as load_data
    from advms.data.loading import load_test_split as load_test_split
    from advms.demonstration import demo as demo
    from advms.deploy.export import export_onnx as export_onnx
    from advms.deploy.limits import ServerLimits as ServerLimits
    from advms.deploy.server import serve as serve
    from advms.errors import AdvmsError as AdvmsError
    from advms.errors import AdvmsWarning as AdvmsWarning
    from advms.evaluation.result import Result as Result
    from advms.evaluation.run import evaluate as evaluate
    from advms.evaluation.run import paper_attacks as paper_attacks
    from advms.evaluation.run import robustness_curve as robustness_curve
    from advms.models import build_model as build_model
    from advms.models.compact import compact as compact
    from advms.models.normalised import Normalised as Normalised
    from advms.pool import Pool as Pool
    from advms.pool import PoolInfo as PoolInfo
    from advms.prediction import Prediction as Prediction
    from advms.prediction import predict as predict
    from advms.report.evidence import save_evidence as save_evidence
    from advms.report.page import write_report as write_report
    from advms.report.records import Record as Record
    from advms.report.summary import summary as summary
    from advms.store.folder import load_pool as load_pool
    from advms.store.folder import save_pool as save_pool
    from advms.store.importing import import_pool as import_pool
    from advms.store.weights import load_checkpoint as load_checkpoint
    from advms.studies.planner import Plan as Plan
    from advms.studies.planner import plan as plan
    from advms.studies.results import StudyResults as StudyResults
    from advms.studies.results import load_results as load_results
    from advms.studies.run import PendingJob as PendingJob
    from advms.studies.run import estimate_sweep as estimate_sweep
    from advms.studies.run import sweep as sweep
    from advms.threat import Threat as Threat
    from advms.training.run import train as train

# Names load on first use, so that `advms --help` does not import torch.
_HOMES = {
    "attacks.presets": ["Attack"],
    "attacks.run": ["attack"],
    "columns": ["TableSchema"],
    "data.dataset": ["Data", "Split"],
    "data.loading": ["load_data", "load_test_split"],
    "demonstration": ["demo"],
    "deploy.export": ["export_onnx"],
    "deploy.limits": ["ServerLimits"],
    "deploy.server": ["serve"],
    "errors": ["AdvmsError", "AdvmsWarning"],
    "evaluation.result": ["Result"],
    "evaluation.run": ["evaluate", "paper_attacks", "robustness_curve"],
    "models": ["build_model"],
    "models.compact": ["compact"],
    "models.normalised": ["Normalised"],
    "pool": ["Pool", "PoolInfo"],
    "prediction": ["Prediction", "predict"],
    "report.evidence": ["save_evidence"],
    "report.page": ["write_report"],
    "report.records": ["Record"],
    "report.summary": ["summary"],
    "store.folder": ["load_pool", "save_pool"],
    "store.importing": ["import_pool"],
    "store.weights": ["load_checkpoint"],
    "studies.planner": ["Plan", "plan"],
    "studies.results": ["StudyResults", "load_results"],
    "studies.run": ["PendingJob", "estimate_sweep", "sweep"],
    "threat": ["Threat"],
    "training.run": ["train"],
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"advms.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'advms' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
