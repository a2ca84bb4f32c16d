"""This module is going away."""

from pd_proxy.kv.lease_watch import LeaseWatch
from pd_proxy.legs import silence


class SilenceWatch(silence.SilenceWatch):
    def __init__(self, leases: LeaseWatch) -> None:
        super().__init__(leases._prober)
