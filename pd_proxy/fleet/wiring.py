"""Giving each step of a request the parts of a deployment that it uses."""

from pd_proxy.admission.priorities import Priorities
from pd_proxy.config.settings import Settings
from pd_proxy.connectors.base import Connector, HandoffMode
from pd_proxy.discovery.catalog import Catalog
from pd_proxy.discovery.resumable import ResumableRoutes
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.kv.lease_watch import LeaseRules
from pd_proxy.request.attempt import Attempter
from pd_proxy.request.client_stream import StreamRules
from pd_proxy.request.decode import DecodeParts
from pd_proxy.request.dispatch import Dispatcher
from pd_proxy.request.generation import GenerationParts
from pd_proxy.request.handoff import HandoffParts
from pd_proxy.request.handoff_choice import HandoffChooser
from pd_proxy.request.one_leg import OneLeg
from pd_proxy.request.overtaking import Overtaking
from pd_proxy.request.prefill import PrefillParts
from pd_proxy.request.prompt_ids import PromptIdRules
from pd_proxy.request.recovery import Recovery
from pd_proxy.request.rendering import Renderer
from pd_proxy.request.reserving import Reserver
from pd_proxy.request.retry_policy import RetryLimits
from pd_proxy.request.suspension import SuspensionParts
from pd_proxy.request.weights import WeightsGuard
from pd_proxy.resume.tokenizer import Tokenizers
from pd_proxy.scheduling.placement import Placer


def wire(
    state: DeploymentState,
    settings: Settings,
    connector: Connector,
    catalog: Catalog,
    placer: Placer,
    priorities: Priorities,
    needs_prefillers: bool,
) -> Dispatcher:
    agreed, summed, local, shared = state.agreed, state.summed, state.local, state.shared
    reserver = Reserver(
        prefillers=summed.prefillers,
        decoders=summed.decoders,
        matching=local.matching,
        abilities=local.abilities,
    )
    overtaking = Overtaking(
        prefillers=summed.prefillers,
        decoders=summed.decoders,
        matching=local.matching,
        on_prefillers=summed.prompts_on_prefillers,
        on_decoders=summed.prompts_on_decoders,
        headroom=summed.headroom,
        top_priority=priorities.top,
        lowest_priority=priorities.lowest,
    )
    tokenizers = Tokenizers(summed.prefillers, summed.decoders, local.upstream, needs_prefillers)
    weights = WeightsGuard(
        connector=connector,
        salt=agreed.weights_salt,
        store=local.kv_store,
        abilities=local.abilities,
        matching=local.matching,
        prober=local.prober,
        patience=settings.first_token_timeout,
    )
    recovery = Recovery(
        reserver=reserver,
        prober=local.prober,
        upstream=local.upstream,
        outliers=local.outliers,
        budget=local.retry_budget,
        counters=local.counters,
        decoder_can_prefill=connector.decoder_can_prefill,
        patience=settings.first_token_timeout,
    )
    is_reordered = settings.decoder_first and connector.mode is HandoffMode.PREFILL_FIRST
    mode = HandoffMode.TOGETHER if is_reordered else connector.mode
    stream_rules = StreamRules(
        may_resume=settings.max_resumes > 0 or settings.preempt,
        holds_tool_calls=settings.hold_tool_calls,
        max_call_size=settings.max_reply_size,
    )
    prompt_ids = PromptIdRules(
        settings.tokenize_once_from, settings.max_body_size, settings.max_reply_size
    )
    renderer = Renderer(
        routes=ResumableRoutes(
            connector=connector,
            mode=mode,
            prefillers=summed.prefillers.pool,
            decoders=summed.decoders.pool,
            abilities=local.abilities,
            may_resume=stream_rules.may_resume,
        ),
        abilities=local.abilities,
        upstream=local.upstream,
        rules=prompt_ids,
    )
    handoffs = HandoffChooser(
        renderer=renderer,
        handoff=HandoffParts(
            connector=connector,
            mode=mode,
            lease_rules=LeaseRules(connector, settings.kv_lease),
            leases=local.leases,
            releaser=local.releaser,
            kv_flow=local.kv_flow,
            fixed_peers=local.fixed_peers,
            bootstraps=local.bootstraps,
            callbacks=shared.callbacks,
            telemetry=shared.telemetry,
            recovery=recovery,
            counters=local.counters,
            signal_timeout=settings.handoff_timeout or connector.signal_timeout,
        ),
        prefill=PrefillParts(
            connector=connector,
            mode=mode,
            reserver=reserver,
            overtaking=overtaking,
            upstream=local.upstream,
            leases=local.leases,
            kv_flow=local.kv_flow,
            abilities=local.abilities,
            bootstraps=local.bootstraps,
            prompt_ids=prompt_ids,
            spacing=local.resume_spacing,
            timeout=settings.prefill_timeout,
        ),
        placer=placer,
        overtaking=overtaking,
        matching=local.matching,
        abilities=local.abilities,
        salts=shared.salts,
        needs_prefillers=needs_prefillers,
        preempts=settings.preempt,
    )
    attempter = Attempter(
        token_rates=local.token_rates,
        placer=placer,
        overtaking=overtaking,
        reserver=reserver,
        matching=local.matching,
        weights=weights,
        handoffs=handoffs,
        spacing=local.resume_spacing,
        decoding=DecodeParts(
            connector=connector,
            decoders=summed.decoders.pool,
            upstream=local.upstream,
            leases=local.leases,
            salts=shared.salts,
            kv_flow=local.kv_flow,
            silence_watch=local.silence_watch,
            meter=local.meter,
            outliers=local.outliers,
            our_name=local.membership.our_name,
            first_token_timeout=settings.first_token_timeout,
            stall_timeout=settings.stall_timeout,
            reply_timeout=settings.reply_timeout,
        ),
    )
    one_leg = OneLeg(
        reserver=reserver,
        tokenizers=tokenizers,
        weights=weights,
        token_rates=local.token_rates,
        upstream=local.upstream,
        outliers=local.outliers,
        timeout=settings.prefill_timeout,
    )
    generation = GenerationParts(
        attempter=attempter,
        one_leg=one_leg,
        recovery=recovery,
        releaser=local.releaser,
        tokenizers=tokenizers,
        preemptor=local.preemptor,
        spacing=local.resume_spacing,
        suspension=SuspensionParts(
            reserver=reserver,
            tokenizers=tokenizers,
            spacing=local.resume_spacing,
            questions=local.questions,
        ),
        stream_rules=stream_rules,
    )
    return Dispatcher(
        connector=connector,
        catalog=catalog,
        gate=agreed.gate,
        open_requests=local.open_requests,
        generation=generation,
        handoffs=handoffs,
        reserver=reserver,
        retry_limits=RetryLimits(
            settings.max_attempts, settings.max_resumes, settings.retry_budget
        ),
        retry_budget=local.retry_budget,
        queue_size=settings.queue_places,
    )
