import prometheus_client
import pytest

from proxy_core.observe.histogram import Histogram, as_metric

BOUNDS = (0.005, 0.1, 1, 2.5, 160)


@pytest.mark.parametrize("label", ["", "phase"])
def test_a_histogram_has_the_samples_that_the_librarys_would(label):
    family = prometheus_client.Histogram(
        "wait", "Meaning", [label] if label else [], buckets=BOUNDS, registry=None
    )
    ours, theirs = Histogram(BOUNDS), family.labels("queue") if label else family
    for value in (0, 0.005, 0.0051, 1, 2, 160, 161):
        ours.observe(value)
        theirs.observe(value)
    [metric] = family.collect()
    expected = [sample for sample in metric.samples if not sample.name.endswith("_created")]
    assert as_metric("wait", "Meaning", label, {"queue": ours}).samples == expected
