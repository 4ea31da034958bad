"""Workers that get a new address, which may be behind NAT. Unlike other faults, these last."""

import asyncio


class AddressFaults:
    def __init__(self, world, cluster):
        self._world, self._random, self._network = world, world.random, world.network
        self._cluster = cluster

    async def change_address(self, scene):
        if host := self._host(self._cluster.members, scene):
            self._world.note("FAULT new address", host)
            self._network.readdress(host)

    async def move_behind_nat(self, scene):
        """It comes out again only if the job would otherwise have no way through."""
        if not (host := self._host(self._cluster.workers, scene)):
            return
        network = self._network
        self._world.note("FAULT behind NAT", host)
        network.readdress(host)
        network.behind_nat[host] = self._random.choice(["drop", "refuse"])
        if not self._cluster.relays and len({*network.behind_nat, *self._cluster.shut_in}) > 1:
            await asyncio.sleep(self._random.uniform(0, 16))
            network.behind_nat.pop(host, None)

    def _host(self, hosts, scene):
        """Uplinks have addresses of their own, and faults of their own."""
        with_uplinks = {host for host, _ in self._network.uplinks}
        plain = [host for host in hosts if host not in with_uplinks]
        if scene and scene.host in plain:
            return scene.host
        return self._random.choice(plain) if plain else None
