import pytest

from gpuflow.core import BadInput
from gpuflow.core.job.metrics import direction_of, main_metric
from gpuflow.core.job.schema import job_from
from gpuflow.core.job.trainer import settings_for
from gpuflow.core.run.sweeps import ranking_scores
from support.runs import made_up_record

NAMES = {
    "lower": "eval_loss v/loss valLoss WER top1_error dice_loss perplexity cross_entropy t.rmse",
    "higher": "eval_accuracy acc1 val/mAP_50 f1_score rougeL rouge1 exact_match r2 score ndcg@10",
    None: "wobble eval_runtime epoch loss_scale anomaly_score glossary neg_log_loss",
}


@pytest.mark.parametrize(("better", "name"), [(b, n) for b in NAMES for n in NAMES[b].split()])
def test_the_usual_names_know_their_direction_and_others_need_one(better, name):
    document = {"name": "x", "train": {"command": "true"}, "gate": {"compare": name}}
    assert direction_of(name) == better
    if better:
        assert job_from(document).gate.compare.better == better
    else:
        with pytest.raises(BadInput, match="does not say which way is better"):
            job_from(document)


@pytest.mark.parametrize(
    ("names", "main"),
    [
        ("eval_loss eval_accuracy eval_runtime epoch", "eval_accuracy"),
        ("train_accuracy val_loss", "val_loss"),
        ("loss recall f1", "f1"),
        ("epoch wobble", None),
    ],
)
def test_the_main_score_is_a_held_out_one(names, main):
    assert main_metric(names.split()) == main


def test_trials_are_ranked_on_validation_data_if_all_have_it():
    lucky = made_up_record(metrics={"f1": 0.9}, validation={"f1": 0.7})
    script = made_up_record(metrics={"f1": 0.8, "val_f1": 0.85})
    assert ranking_scores([lucky, script], "f1") == ({lucky.run_id: 0.7, script.run_id: 0.85}, True)
    script.metrics.pop("val_f1")
    assert ranking_scores([lucky, script], "f1") == ({lucky.run_id: 0.9, script.run_id: 0.8}, False)


@pytest.mark.parametrize(
    ("model", "asked", "is_on"),
    [("mlp", None, True), ("net.py:build", None, False), ("net.py:build", True, True)],
)
def test_cuda_graphs_replay_a_users_model_only_on_request(model, asked, is_on):
    sections = {"data": {"source": "x"}, "model": {"name": model}, "train": {"cuda_graphs": asked}}
    assert settings_for(job_from({"name": "x", **sections})).cuda_graphs is is_on
