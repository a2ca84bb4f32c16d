"""The checks that SGLang makes on a request after its route has accepted it."""

from engine_sim.config import Config
from engine_sim.sglang.errors import Failed, Rejected
from engine_sim.sglang.request import Call
from engine_sim.sglang.rooms import failure


def check_call(call: Call, config: Config, waiting: int) -> None:
    """`waiting` is the length of the queue on the request's rank."""
    steering, mode = call.steering, config.disaggregation_mode
    if (rank := steering.routed_dp_rank) is not None and not 0 <= rank < config.dp_size:
        raise Rejected(f"routed_dp_rank={rank} out of range [0, {config.dp_size})")
    if mode != "null":
        _check_hand_off(call, config)
    refuses_priority = config.abort_on_priority_when_disabled
    if steering.priority is not None and refuses_priority and not config.enable_priority_scheduling:
        raise Failed(
            "Using priority is disabled for this server. Please send a new request without a "
            "priority.",
            status=503,
        )
    limit = config.max_num_queued_reqs
    if mode == "null" and limit is not None and waiting >= limit:
        raise Failed("The request queue is full.", status=503)


def _check_hand_off(call: Call, config: Config) -> None:
    job, steering = call.job, call.steering
    if job.n > 1:
        raise Rejected(
            "Parallel sampling (n > 1) is not supported under PD disaggregation; send n separate "
            "requests instead."
        )
    if config.role == "prefill" and steering.bootstrap_host is None:
        if job.max_tokens > 1:
            raise Failed(
                "A prefill request without a bootstrap host has no decode to continue it, so "
                f"max_new_tokens must be 0 or 1; got max_new_tokens={job.max_tokens}."
            )
    elif not call.bookings:
        raise Failed(
            "Invalid request: Disaggregated request received without bootstrap room id. "
            f"req.rid={job.id!r}"
        )
    elif config.role == "prefill" and steering.disagg_prefill_dp_rank is None:
        for booking in call.bookings:
            implied = booking.room % config.dp_size
            if steering.routed_dp_rank not in (None, implied) and booking.is_real:
                cause = (
                    f"follow_bootstrap_room conflict: dispatched to dp_rank {call.rank} but "
                    f"bootstrap_room {booking.room} implies dp_rank {implied}."
                )
                raise failure("Prefill bootstrap", booking.room, cause)
