from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ds4mlx.outputs import Stats, Status
from ds4mlx.server.metrics import Metrics
from tests.server.clients import Chat


def samples(text):
    """The value of each sample but the histograms' buckets and the times of creation."""
    return {
        (sample.name, *(value for label, value in sample.labels.items() if label != "model_name")): sample.value
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
        if not sample.name.endswith(("_bucket", "_created"))
    }


def test_every_metric_has_its_own_value():
    metrics = Metrics(SimpleNamespace(name='a "b"', status=Status(4096, 8, running=3, waiting=5, cache_usage=0.25)))
    counts = {"drafted": 17, "accepted": 13, "expert_hits": 19, "expert_misses": 23}
    stats = Stats(prompt_tokens=100, cached_tokens=60, generated_tokens=8, decode_seconds=2, **counts)
    metrics.record_first_token(1.5)
    metrics.record_reply(stats, "stop", 4)
    metrics.record_reply(Stats(prompt_tokens=1), "abort", 0.5)
    assert samples(metrics.text()) == {
        ("vllm:num_requests_running",): 3,
        ("vllm:num_requests_waiting",): 5,
        ("vllm:kv_cache_usage_perc",): 0.25,
        ("vllm:prompt_tokens_total",): 101,
        ("vllm:generation_tokens_total",): 8,
        ("vllm:prefix_cache_queries_total",): 101,
        ("vllm:prefix_cache_hits_total",): 60,
        ("vllm:spec_decode_num_draft_tokens_total",): 17,
        ("vllm:spec_decode_num_accepted_tokens_total",): 13,
        ("ds4mlx:expert_cache_hits_total",): 19,
        ("ds4mlx:expert_cache_misses_total",): 23,
        ("vllm:request_success_total", "stop"): 1,
        ("vllm:request_success_total", "abort"): 1,
        ("vllm:time_to_first_token_seconds_count",): 1,
        ("vllm:time_to_first_token_seconds_sum",): 1.5,
        ("vllm:request_time_per_output_token_seconds_count",): 1,
        ("vllm:request_time_per_output_token_seconds_sum",): 0.25,
        ("vllm:e2e_request_latency_seconds_count",): 2,
        ("vllm:e2e_request_latency_seconds_sum",): 4.5,
    }


@pytest.mark.parametrize(("api_key", "replies"), [(None, 1), ("sesame", 2)])
def test_metrics_that_need_no_key_hold_no_length_of_the_owners(serve, api_key, replies):
    served = serve(api_key=api_key, secret="owner")
    for key in "owner", "sesame":
        usage = served.ask(Chat.path, {"messages": ["Hi"]}, {"x-api-key": key})[1]["usage"]
    counted = samples(served.open("/metrics", None, {"x-api-key": "sesame"}, method="GET").getresponse().read())
    assert counted["vllm:prompt_tokens_total",] == replies * usage["prompt_tokens"]
    assert counted["vllm:time_to_first_token_seconds_count",] == replies
