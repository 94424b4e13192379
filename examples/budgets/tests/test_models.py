import pytest
from models import Classifier, Tagger


def test_classifier(model_budget):
    model_budget(Classifier, "32,3,32,32", max_params="50K", output_shape=(32, 10))


@pytest.mark.parametrize("length", [16, 512])
def test_tagger_fits_on_a_small_device(model_budget, length):
    model_budget(Tagger, f"1,{length}:int64", mode="eval", device="cpu", max_memory="8MiB")


def test_classifier_has_not_grown(model_snapshot):
    model_snapshot(Classifier, "32,3,32,32", tolerance="5%")
