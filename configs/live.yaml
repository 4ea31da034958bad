# Sends a camera to a player and to a recording. docs/guides/live.md explains it.
#   RECORDING=/path/to/show.ts streamgrid submit live.yaml
#   ffplay -fflags nobuffer udp://127.0.0.1:1234    # at the studio
# To try it without a camera, set FORMAT=lavfi CAMERA=testsrc2,realtime.
name: live
tasks:
  camera:
    uses: exec
    with:
      command: [
        ffmpeg, -nostdin, -v, error, -f, "${FORMAT:-v4l2}", -i, "${CAMERA:-/dev/video0}",
        -pix_fmt, yuv420p, -c:v, libx264, -preset, veryfast, -tune, zerolatency,
        -g, "30", -b:v, 8M, -maxrate, 8M, -bufsize, 4M, -f, mpegts, "-"
      ]
      spool: 4GiB         # an hour of video, for when the coordinator cannot be reached
    worker: van
    max_lag: 2s
    cut_at: keyframes
  player:                 # by way of UDP, so that viewers can come and go
    uses: exec
    with: {command: [socat, -u, -b1316, "-", "UDP-DATAGRAM:${PLAYER:-127.0.0.1:1234}"]}
    inputs: [camera]
    worker: studio
  recording:
    uses: file.write
    with: {path: "${RECORDING}"}
    inputs: [camera]
    worker: studio
