"""Which connections a guest may open: only those that an order says lead to it. No I/O."""

from streamgrid.protocol.assignments import Order
from streamgrid.protocol.messages import Attach, AwaitState, OfferState

Purpose = Attach | AwaitState | OfferState


def addressee(purpose: Purpose) -> int:
    """The epoch of the instance that the connection is for."""
    match purpose:
        case Attach():
            return purpose.peer_epoch
        case AwaitState():
            return purpose.predecessor
        case OfferState():
            return purpose.successor


def caller(order: Order, purpose: Purpose) -> int:
    """The epoch of the instance that opened the connection."""
    match purpose:
        case Attach():
            return purpose.epoch
        case AwaitState():
            return purpose.successor
        case OfferState():
            return order.predecessor.epoch if order.predecessor else 0


def vouches(order: Order, purpose: Purpose, guest: str) -> bool:
    match purpose:
        case Attach(producer, consumer):
            is_input = consumer == order.task
            peer = order.inputs.get(producer) if is_input else order.outputs.get(consumer)
        case AwaitState():
            peer = order.successor
        case OfferState():
            peer = order.predecessor
    return peer is not None and (peer.guest, peer.epoch) == (guest, caller(order, purpose))
