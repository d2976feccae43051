"""The public names. A program written against them must keep working, so only add to this."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from torch import nn

import cfsm_sklearn

CSVRG = (
    "module=None, *, {}criterion=None, optimizer=None, alpha=0.0001, C=None, l1_ratio=0.0, "
    "bounds=None, fit_intercept=True, {}max_samples=None, max_age=None, half_life=None, "
    "solver='auto', tol=0.0001, total_tol=0.1, max_epochs=None, n_steps=None, "
    "batch_size=None, lr=None, "
    "lr_schedule='linear', refresh_fraction=None, forget='auto', augment=None, device='auto', "
    "cuda_graphs='auto', callbacks=None, early_stopping=False, validation_fraction=0.1, "
    "storage=None, random_state=None, verbose=0, **torch_params"
)
META = (
    "module=None, *, adaptation='auto', inner_lr=0.1, inner_steps=1, window=1, eta=None, b1=1.0, "
    "first_order=False, query_statistics=False, n_tasks=100, max_epochs=None, device='auto', "
    "random_state=None, verbose=0, **torch_params"
)
NAMES = {
    "CSVRGClassifier": CSVRG.format(
        "loss='log_loss', ", "class_weight=None, unknown_classes='auto', "
    ),
    "CSVRGRegressor": CSVRG.format("loss='squared_error', power=1.5, huber_delta=1.0, ", ""),
    "IncrementalPipeline": (
        "steps, *, refit_fraction='auto', transform_input=None, memory=None, verbose=False"
    ),
    "load": "path, client=None",
    "make_incremental_pipeline": "*steps, **params",
    "save": "estimator, path, *, overwrite=False",
    "OnlineMetaClassifier": META,
    "OnlineMetaRegressor": META,
    "distributed.DaskStorage": "client=None, *, replicas=2",
    "forgetting.RemovalAudit": "lines, score, allowed, are_held",
    "forgetting.audit_removal": (
        "estimator, X_removed, y_removed, X_test, y_test, *, sample_ids=None, before=None"
    ),
    "forgetting.certified_release": "estimator, epsilon, delta, random_state=None",
    "inspection.AlphaPath": "alphas, losses, reliable, best",
    "inspection.CoefTable": "subject, parts, kind, level",
    "inspection.LeaveOneOut": "subject, parts, groups",
    "inspection.PredictionInterval": "level, prediction, lower, upper",
    "inspection.RankedPairs": "pairs, scores",
    "inspection.RowInfluence": "subject, parts, changes",
    "inspection.alpha_path": "estimator, alphas=None, *, by=None",
    "inspection.coef_table": "estimator, *, robust='auto', by=None, level=0.95",
    "inspection.leave_one_out": "estimator, *, by=None",
    "inspection.prediction_interval": "estimator, X, *, level=0.9, by=None, sample_weight=None",
    "inspection.rank_pairs": "pipeline",
    "inspection.row_influence": "estimator, X, y",
    "model_selection.cross_val_predict": (
        "estimator, X, y=None, *, groups=None, cv=None, n_jobs=None, verbose=0, params=None, "
        "pre_dispatch='2*n_jobs', method='predict'"
    ),
    "model_selection.cross_validate": (
        "estimator, X, y=None, *, groups=None, scoring=None, cv=None, n_jobs=None, verbose=0, "
        "params=None, pre_dispatch='2*n_jobs', return_train_score=False, return_estimator=False, "
        "return_indices=False, error_score=nan"
    ),
    "modules.BertClassifier": (
        "name='google-bert/bert-base-uncased', max_length=128, n_outputs=None"
    ),
    "modules.Conv4": "width=64, n_outputs=None",
    "modules.FrozenEncoder": (
        "model='sentence-transformers/all-MiniLM-L6-v2', *, pooling='auto', normalize='auto', "
        "batch_size=64, max_length=None, device='auto', verbose=1"
    ),
    "modules.Linear": "bias=True, n_outputs=None",
    "modules.MLP": "hidden=(100,), dropout=0, n_outputs=None",
    "modules.PreActResNet18": "width=64, n_outputs=None",
    "modules.RandomCropFlip": "padding=4, flip=True",
    "plotting.plot_history": "estimator",
    "preprocessing.AdditiveFeatures": "*, pairs=None, categorical_features=None",
    "theory.pl_parameters": "L, mu, K, D, epsilon",
}

PREDICTS = {"predict(X)", "history_", "module_"}
PREDICTS |= {"n_features_in_", "feature_names_in_"}
CLASSIFIES = {"predict_proba(X)", "predict_log_proba(X)", "decision_function(X)", "classes_"}
HOLDS_ROWS = {"n_samples_", "sample_ids_", "history_"}
REMOVES = "partial_unfit(X=None, y=None, *, sample_ids=None, {}missing='raise')"
ADDS = "partial_fit(X, y=None, classes=None, sample_weight=None, *, sample_ids=None{})"
LINEAR = {"coef_", "intercept_", "n_grad_evals_", "net_", "optimality_gap()", "gradient_norm()"}
LINEAR |= {"gap_bound_", "to_sklearn()"}
LINEAR |= {"fit(X, y=None, sample_weight=None, *, classes=None, sample_ids=None, timestamps=None)"}
LINEAR |= {ADDS.format(", timestamps=None, if_held='add'"), REMOVES.format("before=None, ")}
LINEAR |= {"held_rows(sample_ids=None)", "refit()", "without_data()"}
LINEAR |= {"score(X, y=None, sample_weight=None)"}
ADAPTS = {"adapt(X, y)", "without_data()", "adaptation_", "local_regret_", *PREDICTS}
ADAPTS |= {"score(X, y, sample_weight=None)"}
MEMBERS = {
    "CSVRGClassifier": PREDICTS | HOLDS_ROWS | LINEAR | CLASSIFIES,
    "CSVRGRegressor": PREDICTS | HOLDS_ROWS | LINEAR,
    "IncrementalPipeline": {"refit()", "held_rows(sample_ids=None)", "gap_bound_"}
    | {"to_sklearn(*, allow_rows=False)", "without_data(*, allow_rows=False)"}
    | {ADDS.format(", timestamps=None, if_held='add', **params"), REMOVES.format("before=None, ")}
    | HOLDS_ROWS,
    "OnlineMetaClassifier": {
        "fit(X, y, tasks=None, *, classes=None)",
        "partial_fit(X, y, classes=None, *, query=None)",
        *ADAPTS,
        *CLASSIFIES,
    },
    "OnlineMetaRegressor": {"fit(X, y, tasks=None)", "partial_fit(X, y, *, query=None)", *ADAPTS},
    "forgetting.RemovalAudit": {"to_frame()", "plot()", "forgot", "test_change"},
    "inspection.RankedPairs": {"to_frame()", "plot()"},
    "preprocessing.AdditiveFeatures": {
        "fit(X, y=None)",
        "transform(X)",
        "fit_transform(X, y=None)",
        "get_feature_names_out(input_features=None)",
        "categories_",
        "knots_",
    },
    "modules.RandomCropFlip": {"padding", "flip"},
    **{
        f"inspection.{name}": {"to_frame()", "plot()"}
        for name in ("AlphaPath", "CoefTable", "LeaveOneOut", "PredictionInterval", "RowInfluence")
    },
    "modules.FrozenEncoder": {
        "fit(X=None, y=None)",
        "fingerprint()",
        "transform(X)",
        "fit_transform(X, y=None, **fit_params)",
        "get_feature_names_out(input_features=None)",
    },
}


def found(name):
    module, _, last = f"cfsm_sklearn.{name}".rpartition(".")
    return getattr(import_module(module), last)


def parameters(function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare))


def test_the_modules_export_these_names_and_the_reference_has_them_all():
    exported = set(cfsm_sklearn.__all__)
    for _, name, _ in pkgutil.iter_modules(cfsm_sklearn.__path__):
        if not name.startswith("_"):
            module = import_module(f"cfsm_sklearn.{name}")
            exported |= {f"{name}.{one}" for one in module.__all__}
            inner = pkgutil.iter_modules(getattr(module, "__path__", []))
            assert all(one.name.startswith("_") for one in inner)
    reference = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    assert exported == set(NAMES) == set(re.findall(r":: cfsm_sklearn\.([\w.]+)", reference))


@pytest.mark.parametrize("name", NAMES)
def test_each_has_these_parameters_and_members_and_an_example(name):
    public = found(name)
    assert parameters(public) == f"({NAMES[name]})"
    assert ">>>" in public.__doc__
    if inspect.isclass(public):
        assert "._" not in public.__module__  # or a pickle would name a private module
        base = next(
            one for one in (Pipeline, BaseEstimator, nn.Module, object) if issubclass(public, one)
        )
        own = set(dir(public)) - set(dir(base))
        own = {one: getattr(public, one) for one in own if not one.startswith(("_", "set_"))}
        members = {k + (parameters(v) if callable(v) else "") for k, v in own.items()}
        assert members == MEMBERS.get(name, set())
