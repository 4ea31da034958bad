"""Which connections a guest may open: only those that an order says lead to it. No I/O."""

from streamgrid.protocol.assignments import Order
from streamgrid.protocol.messages import Attach, AwaitState, CallBack

Purpose = Attach | AwaitState | CallBack


def addressee(purpose: Purpose) -> int:
    """The epoch of the instance that the connection is for."""
    match purpose:
        case Attach() | CallBack():
            return purpose.peer_epoch
        case AwaitState():
            return purpose.predecessor


def caller(purpose: Purpose) -> int:
    """The epoch of the instance that opened the connection."""
    match purpose:
        case Attach() | CallBack():
            return purpose.epoch
        case AwaitState():
            return purpose.successor


def vouches(order: Order, purpose: Purpose, guest: str) -> bool:
    match purpose:
        case Attach(producer, consumer):
            is_input = consumer == order.task
            peer = order.inputs.get(producer) if is_input else order.outputs.get(consumer)
        case AwaitState():
            peer = order.successor
        case CallBack(epoch):
            peers = (*order.inputs.values(), *order.outputs.values(), order.predecessor)
            peer = next((each for each in peers if each and each.epoch == epoch), None)
    return peer is not None and (peer.guest, peer.epoch) == (guest, caller(purpose))
