"""The first page."""

from tarry.errors import UsageError
from tarry.operating import finding, health
from tarry.web.ui import throughput
from tarry.web.ui.visit import Page, Visit

_FAILURES = 6


async def overview(visit: Visit) -> Page:
    store, period = visit.store, visit.text("period") or "1h"
    if period not in throughput.PERIODS:
        raise UsageError(f"The period is one of {', '.join(throughput.PERIODS)}.")
    length = throughput.PERIODS[period]
    return Page(
        "overview.html",
        health=await health.health(store),
        throughput=await throughput.read(store, length),
        period=period,
        periods=throughput.PERIODS,
        failed=await health.failed_since(store, store.clock.now() - length),
        failures=await finding.listed(store, finding.Filters(status="failed"), _FAILURES),
    )
