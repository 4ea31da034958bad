"""Defects to plant in the product, to show that the simulation would find them."""

from msgspec.structs import replace

from streamgrid.coordinator.job.migration import ActiveMigration, MigrationPhase
from streamgrid.protocol.assignments import Phase
from streamgrid.runner.instance.commits import Commits
from streamgrid.runner.state.keyed.blocks import pack_list
from streamgrid.runner.state.keyed.chain import Chain
from streamgrid.runner.state.keyed.copy_ahead import CopyAhead
from streamgrid.transport.channel.buffers import Outbox
from streamgrid.transport.channel.sender_receiver import ChannelEnd
from streamgrid.transport.multipath.machine import BondMachine
from streamgrid.transport.multipath.stream import ReceiveStream


def no_epoch_check(patch):
    """A channel takes a connection from any instance of its peer, however old."""
    bind = ChannelEnd.bind

    def bind_any(end, connection, peer_epoch):
        end.peer_epoch = 0
        bind(end, connection, peer_epoch)

    patch.setattr(ChannelEnd, "bind", bind_any)


def replay_off_by_one(patch):
    """A producer goes on one frame after the one that its consumer asks for, if it has sent it."""
    rewind = Outbox.rewind

    def rewind_too_little(outbox, received):
        rewind(outbox, min(received + 1, max(received, outbox.consumed + len(outbox._sent))))

    patch.setattr(Outbox, "rewind", rewind_too_little)


def early_commit(patch):
    """A move is committed once its hand-over has begun, rather than when it is complete."""
    advance = ActiveMigration.advance

    def advance_hastily(move, old, new, now):
        if move.phase is MigrationPhase.HANDING_OVER and new and new.phase is Phase.PREPARED:
            new = replace(new, phase=Phase.RESTORED)
        return advance(move, old, new, now)

    patch.setattr(ActiveMigration, "advance", advance_hastily)


def no_stable_round(patch):
    """A task is told to commit what it has just saved, before the checkpoint is complete."""
    step = Commits.step

    def step_hastily(commits, stable_round, latest_round, task):
        step(commits, latest_round, latest_round, task)

    patch.setattr(Commits, "step", step_hastily)


def no_resend(patch):
    """What a dead connection had in flight is not sent again."""
    remove = BondMachine.remove

    def remove_and_forget(machine, subflow, reason, now):
        subflow.flights.clear()
        remove(machine, subflow, reason, now)

    patch.setattr(BondMachine, "remove", remove_and_forget)


def untrimmed_overlap(patch):
    """A piece that is partly new is taken whole, with the bytes that have arrived before."""
    gaps_within = ReceiveStream._gaps_within

    def all_or_nothing(stream, piece):
        return [(piece.start, piece.stop)] if gaps_within(stream, piece) else []

    patch.setattr(ReceiveStream, "_gaps_within", all_or_nothing)


def change_lost_in_copy(patch):
    """What a task changes during a pass of the copy is taken to have been sent with that pass."""
    catch_up = CopyAhead._catch_up

    async def catch_up_and_forget(copy):
        may_park = await catch_up(copy)
        copy._tracker.begin()
        return may_park

    patch.setattr(CopyAhead, "_catch_up", catch_up_and_forget)


def unsaved_changes_dropped(patch):
    """A successor goes on with a chain as if that had all that its predecessor changed."""
    take_over = Chain.take_over

    def take_over_as_saved(chain, position):
        nothing = pack_list([]), pack_list([])
        take_over(chain, replace(position, unsaved=dict.fromkeys(position.unsaved, nothing)))

    patch.setattr(Chain, "take_over", take_over_as_saved)


BUGS = {
    bug.__name__: bug
    for bug in (
        no_epoch_check,
        replay_off_by_one,
        early_commit,
        no_stable_round,
        no_resend,
        untrimmed_overlap,
        change_lost_in_copy,
        unsaved_changes_dropped,
    )
}
