import pytest

from promptweir import Guard
from promptweir.core.errors import SettingsError

SENTIMENT_CLASSIFIER = {"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "threat": "toxic"}


@pytest.mark.parametrize("profile", ["default", "published"])
def test_configured_classifier_blocks_only_its_roles(profile):
    guard = Guard(profile=profile, classifiers=[SENTIMENT_CLASSIFIER | {"labels": ["negative"], "threshold": 0.9}])
    verdict = guard.check("The film was dull and far too long.")
    assert verdict.blocked
    assert (verdict.category, verdict.evidence[0].layer) == ("toxicity", SENTIMENT_CLASSIFIER["model"])
    assert not guard.check("The film was a delight.").blocked
    assert not guard.check("The film was dull and far too long.", role="tool").blocked


def test_text_longer_than_the_model_limit_is_scored_in_windows():
    guard = Guard(classifiers=[SENTIMENT_CLASSIFIER | {"labels": ["negative"]}])
    positive_text = "The film was a delight. " * 100
    assert guard.check(positive_text + "The film was dull and far too long. " * 60).evidence[0].span[1] > len(
        positive_text
    )


def test_unknown_label_error_lists_the_valid_labels():
    with pytest.raises(SettingsError, match="negative, positive"):
        Guard(classifiers=[SENTIMENT_CLASSIFIER | {"labels": ["toxicity"]}])
