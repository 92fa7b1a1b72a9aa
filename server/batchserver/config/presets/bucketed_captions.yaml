# Hypernetwork and textual-inversion training.
datasets:
  train:
    source:
      type: caption_folder
      root: "${IMAGE_ROOT}"  # one flat folder of images, with captions in <stem>.txt
      # captions_from: names  # for images whose file name is their caption
    pipeline:
      type: bucketed_captions
      width: 512
      height: 512
      template_file: "${TEMPLATE_FILE}"
      placeholder_token: "*"
      vae: "${VAE:-}"  # an AutoencoderKL; if unset, batches hold pixel_values in place of latent_sample
