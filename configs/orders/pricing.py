"""The function that pipeline.yaml maps over each order."""


def add_total(order):
    if order["quantity"] == 0:
        return None  # drops the record
    order["total"] = round(order["quantity"] * order["price"], 2)
    return order
