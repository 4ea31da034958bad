# It has no end, and writes nothing to the disk.
name: demo
tasks:
  source: {uses: "noise:noise", worker: site-a}
  relay: {uses: relay, inputs: [source], labels: {role: relay}}
  sink: {uses: checksum, inputs: [{from: relay, via: {role: relay}}], worker: site-b}
