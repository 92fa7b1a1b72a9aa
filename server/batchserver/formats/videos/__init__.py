"""Video containers: opening them safely, and finding their frames and times.

- `demuxing.py` detects the container, and opens it with FFmpeg (through PyAV).
- `probing.py` computes a video's *probe*, the description that an index stores.
- `timeline.py` holds the frame times and keyframes of a probe, and selects a clip's frames.
- `ranges.py` narrows a probe to the range of time that a table's row gives.
- `frame_sequence.py` presents a folder of images as a video file.
- `crops.py` and `webp.py` parse two things that PyAV does not provide: container crops and animated WebP.

`batchserver.video` uses the probe to decode frames. An index stores the message of a `BadRecord` from probing
as the reason for leaving the video out, so those messages must not change.
"""
