# Compresses a file before it leaves its site, then reads the archive back to check it.
# The job succeeds with two results, `sent` and `stored`, that should be equal.
#   SOURCE=/path/to/file COPY=/path/to/copy.zst streamgrid run backup.yaml
name: backup
tasks:
  read: {uses: file.read, with: {path: "${SOURCE}"}, worker: site-a}
  sent: {uses: checksum, inputs: [read], worker: site-a}
  pack: {uses: compress, inputs: [sent], worker: site-a}
  relay: {uses: relay, inputs: [pack], labels: {role: relay}}
  write: {uses: file.write, with: {path: "${COPY}"}, inputs: [relay], worker: site-b}

  read-back: {uses: file.read, needs: {path: write}, worker: site-b}
  unpack: {uses: decompress, inputs: [read-back], worker: site-b}
  stored: {uses: checksum, inputs: [unpack], worker: site-b}
