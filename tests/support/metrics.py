"""Reads metrics, from a server or from a front's statistics."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families


def families(server):
    return {family.name: family for family in text_string_to_metric_families(server.http.get("/metrics").text)}


def scrape(server):
    """Each series' value, by its name with no prefix and its own labels' values, in the order of their names."""

    def key(sample):
        own = [value for name, value in sorted(sample.labels.items()) if name not in ("model_name", "engine")]
        return ":".join([sample.name.rpartition(":")[2], *own])

    return Counter({key(sample): sample.value for family in families(server).values() for sample in family.samples})


def observed(stats, name):
    """A histogram's `sum`, its `count`, and the count up to each bound."""
    return {each.labels.get("le", each.name.rpartition("_")[2]): each.value for each in stats.histograms[name].samples}
