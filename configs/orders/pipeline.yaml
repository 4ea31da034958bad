# Reads a CSV as a spreadsheet saved it, prices each order with a Python function, and writes a CSV.
# One order cannot be priced; it is kept in priced.csv.price.rejects.
#   OUT=/tmp streamgrid run pipeline.yaml
name: orders
tasks:
  read:
    uses: file.read
    with: {path: orders.csv, format: csv}
  price:
    uses: map
    with: {function: "pricing:add_total", on_error: skip}
    inputs: [read]
  write:
    uses: file.write
    with: {path: "${OUT:-.}/priced.csv", format: csv, if_exists: replace}
    inputs: [price]
