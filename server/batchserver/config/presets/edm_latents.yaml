# EDM2, from what `dataset_tool.py encode` wrote: `for latents, labels in loader`, with one-hot labels.
# The pipeline samples and scales the latents, so the loop must not call `encoder.encode_latents`.
datasets:
  train:
    source:
      type: folder
      root: "${DATA_ROOT}"  # the zip or folder, with its dataset.json
    pipeline:
      type: recipe
      as_tuple: true
      batch:
        latents:
          array: npy
          moments: deviation
          shift: [5.81, 3.25, 0.12, -2.15]
          scale: [0.11990408, 0.10822511, 0.13477089, 0.15243902]  # 0.5 / [4.17, 4.62, 3.71, 3.28]
        labels: {integer: cls, one_hot: "${NUM_CLASSES:-1000}"}
