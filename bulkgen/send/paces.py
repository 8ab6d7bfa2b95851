"""Makes a run's endpoints, each with the pace that it was last found to allow, and remembers what this run finds."""

from collections.abc import Callable

from bulkgen.endpoint.ceiling import Ceilings
from bulkgen.endpoint.endpoint import Endpoint
from bulkgen.endpoint.health import Health
from bulkgen.endpoint.pacing.pacer import Finding, Pacer
from bulkgen.journal.journal import Journal
from bulkgen.journal.memory import Pace
from bulkgen.money.prices import Prices
from bulkgen.plan.survey import Survey
from bulkgen.prompts.request import digest
from bulkgen.providers import url_of
from bulkgen.sites import Site
from bulkgen.wire.dialects import dialect_of


class Paces:
    def __init__(self, survey: Survey, journal: Journal) -> None:
        self._job, self._journal = survey.brief.job, journal
        self._models = sorted(survey.scanned.models), (survey.brief.overrides or {}).get("model")

    def endpoints(self, sites: list[Site], most_in_flight: int, wake: Callable[[], None]) -> list[Endpoint]:
        job, last_run = self._job, self._journal.memory().last_run
        known = last_run.paces | ({last_run.pace.found_for: last_run.pace.finding} if last_run.pace else {})
        shared, endpoints = Ceilings(job.rpm, job.tpm, wake), []
        for place, site in enumerate(sites):
            is_fixed = bool(site.concurrency or (job.concurrency and len(sites) == 1))
            most = min(site.concurrency or most_in_flight, most_in_flight)
            pacer = Pacer(most, job.timeout, fixed=is_fixed, remembered=known.get(self._name_of(site), Finding()))
            ceilings = Ceilings(site.rpm, site.tpm, wake, within=shared)
            endpoints.append(
                endpoint := Endpoint(place, site, Prices(job, site.profile), pacer, Health(job.patience), ceilings)
            )
            endpoint.awaits_cache = job.prompt_cache
        return endpoints

    def remember(self, endpoints: list[Endpoint]) -> None:
        """A spent quota says nothing of the pace."""
        with self._journal.remembering() as memory:
            last_run, names = memory.last_run, [self._name_of(endpoint.site) for endpoint in endpoints]
            last_run.paces = {name: last_run.paces[name] for name in names if name in last_run.paces}
            for name, endpoint in zip(names, endpoints, strict=True):
                if not (endpoint.retired and endpoint.retired.reason == "quota"):
                    last_run.paces[name] = endpoint.pacer.finding
            last_run.pace = Pace(names[0], last_run.paces[names[0]]) if names[0] in last_run.paces else last_run.pace

    def _name_of(self, site: Site) -> str:
        """A digest, since an address can hold a secret."""
        address = url_of(site.profile, dialect_of(site.profile).route)
        return digest((address, *self._models, site.name, site.model) if site.name else (address, *self._models))
