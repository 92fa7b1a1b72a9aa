# The pinned datasets. Add cases, but never change one: expected/ holds what a release gave for it.
#
#   dataset       a dataset of a server's config. $INPUTS stands for the folder inputs/.
#   loader        keywords of the loader, over those in cases.py
#   approximate   entries of the batch that may differ by rounding between CPUs. All others are exact.
#   needs_models  it loads transformers or diffusers, which is slow
#   misread       the release served wrong records or labels for it, so only its cursor and index are pinned
#   keeps_old_defaults  false for a case that was recorded after 0.2.0, to which old_defaults.py adds nothing

parts:
  - &classes {type: image_folder, root: $INPUTS/classes}
  - &large {type: image_folder, root: $INPUTS/large}
  - &odd {type: image_folder, root: $INPUTS/odd}
  - &captioned {type: caption_folder, root: $INPUTS/captioned}
  - &listed {type: datalist, root: $INPUTS/classes, list_file: $INPUTS/images.txt, names_file: $INPUTS/names.txt}
  - &lines {type: jsonl, path: [$INPUTS/tokens-a.jsonl, $INPUTS/tokens-b.jsonl]}
  - &shards {type: webdataset, shards: "$INPUTS/shards/{0..1}.tar"}
  - &compressed {type: webdataset, shards: $INPUTS/compressed/*.tar.*}
  - &damaged {type: webdataset, shards: $INPUTS/damaged.tar.gz}
  - &pyramid {type: pyramid_flow, resolution: 32, num_stages: 3, patch_size: 2, attention_head_dim: 8}
  - &pyramid_floats [pixel_values, target_values, pos_embed, timesteps]
  - &crop_and_flip {resize_smallest_side: 24, random_crop_h_w: "16, 20", horizontal_flip: true}
  - &text_image {type: text_image, augmentations: *crop_and_flip}
  - &aspect_buckets {type: sdxl, aspect_buckets: {resolution: 32, step: 8, max_ratio: 2}}
  - &prompts {type: bucketed_captions, width: 128, height: 128, template_file: $INPUTS/templates.txt}
  - &vae {path: $INPUTS/model, subfolder: vae}
  - &titok {type: tokenizer_images, resize_shorter_edge: 24, crop_size: 16, min_tokens: 2, max_tokens: 12}
  - &raw_fields {type: "released.user_code:RawFields"}
  - &one_rank {rank: 0, world_size: 1}

cases:
  # Sources
  source_image_folder:
    dataset: {source: *classes, pipeline: *raw_fields}
  source_caption_folder:
    dataset: {source: {<<: *captioned, word_regex: "[a-z]+", word_join: "+"}, pipeline: *raw_fields}
  source_datalist:
    dataset: {source: *listed, pipeline: *raw_fields}
  source_jsonl:
    dataset: {source: *lines, pipeline: *raw_fields}
  source_shard_folder:
    dataset: {source: {type: webdataset, shards: $INPUTS/shards}, pipeline: *raw_fields}
  source_wdinfo:
    dataset: {source: {type: webdataset, shards: $INPUTS/shards/wdinfo.pkl}, pipeline: *raw_fields}
  source_compressed_shards:
    dataset: {source: *compressed, pipeline: *text_image}

  # Choosing records
  where:
    dataset:
      source: {<<: *shards, where: [aesthetic >= 1, "language in [en, de]"]}
      pipeline: *text_image
  exclusions_and_version:
    dataset:
      source: {<<: *classes, exclude: [cat/00.jpg], exclude_file: $INPUTS/takedowns.txt, version: second}
      pipeline: *text_image
  resolution_filter:
    dataset:
      source: *shards
      pipeline: {<<: *text_image, filterings: {resolution: {value: 40, method: larger}}}
  deny:
    dataset: {source: *shards, pipeline: *text_image, deny: [0.tar/0002, 1.tar/0011, 1.tar/0020]}
    loader: {<<: *one_rank, batch_size: 8}
  bad_records:
    dataset: {source: *damaged, pipeline: *text_image}
    loader: *one_rank
  bad_records_in_buckets:
    dataset: {source: *damaged, pipeline: *aspect_buckets}
    loader: *one_rank
  on_error_raise:
    dataset: {source: *shards, pipeline: *text_image, on_error: raise}

  # Orders
  order_block:
    dataset: {source: *lines, pipeline: {type: pretokenized}, order: {type: block, run: 3}}
  order_block_default_run:
    dataset: {source: *shards, pipeline: *text_image, order: block}
  order_block_with_buckets:
    dataset: {source: *shards, pipeline: *aspect_buckets, order: {type: block, run: 2}}
  order_same_bucket_per_step:
    dataset: {source: *shards, pipeline: *aspect_buckets, order: {same_bucket_per_step: true}}
  order_unshuffled:
    dataset: {source: *shards, pipeline: *text_image, shuffle: false}
  order_unshuffled_by_loader:
    dataset: {source: *shards, pipeline: *aspect_buckets}
    loader: {shuffle: false}
  order_evaluation:
    dataset: {source: *shards, pipeline: *titok, evaluation: true}
    loader: {batch_size: 7}
  order_padded:
    dataset: {source: *lines, pipeline: {type: pretokenized}, pad: true}
    loader: {batch_size: 6}
  order_samples_per_epoch:
    dataset: {source: *shards, pipeline: *text_image, samples_per_epoch: 19}
  mixture:
    dataset:
      source: &mixture
        type: mixture
        sources:
          web: {weight: 3, source: *shards}
          curated: {weight: 1, source: *captioned}
          classes: {weight: 0.5, source: *classes}
      pipeline: *text_image
  mixture_reweighted:
    dataset:
      source:
        type: mixture
        sources:
          web: {weight: 1, source: *shards}
          curated: {weight: 2, source: *captioned}
          packed: {weight: 1, source: *compressed}
      pipeline: *text_image
  mixture_with_buckets:
    dataset: {source: *mixture, pipeline: *aspect_buckets, samples_per_epoch: 40}

  # Decoding
  large_jpegs_fast:
    dataset:
      source: *large
      pipeline: {type: text_image, augmentations: &to_96 {resize_smallest_side: 96, center_crop_h_w: "96, 96"}}
    loader: *one_rank
  large_jpegs_exact:
    dataset: {source: *large, pipeline: {type: text_image, augmentations: *to_96, fidelity: exact}}
    loader: *one_rank
  large_jpegs_adm_crop:
    dataset: {source: *large, pipeline: {type: class_conditional, image_size: 96}}
    loader: *one_rank
  large_jpegs_pyramid:
    dataset: {source: *large, pipeline: {<<: *pyramid, resolution: 88, num_stages: 2}}
    loader: *one_rank
    approximate: *pyramid_floats
  odd_images:
    dataset: {source: *odd, pipeline: *text_image}
    loader: *one_rank
  exif_transpose:
    dataset: {source: *shards, pipeline: {<<: *aspect_buckets, exif_transpose: true}}
    loader: {<<: *one_rank, batch_size: 8}

  # Built-in pipelines
  pyramid_flow:
    dataset: {source: *classes, pipeline: *pyramid}
    approximate: *pyramid_floats
  pyramid_flow_defaults:
    dataset: {source: *classes, pipeline: {type: pyramid_flow}}
    loader: {world_size: 4}
    approximate: *pyramid_floats
  pyramid_flow_exact_centred_rotating:
    dataset:
      source: *classes
      pipeline: {<<: *pyramid, fidelity: exact, center_crop: true, rotate_stages: true}
    approximate: *pyramid_floats
  text_image:
    dataset: {source: *shards, pipeline: {<<: *text_image, caption_dropout: 0.4}}
  text_image_exact_flip_first:
    dataset:
      source: *shards
      pipeline:
        type: text_image
        fidelity: exact
        augmentations: {horizontal_flip: true, resize_smallest_side: 24, center_crop_h_w: "21, 30"}
        first_stage_key: jpg
        cond_stage_key: txt
  text_image_bfloat16:
    dataset: {source: *shards, pipeline: *text_image}
    loader: {float_dtype: bfloat16}
  text_image_tokenized:
    dataset:
      source: *shards
      pipeline:
        <<: *text_image
        caption_dropout: 0.3
        tokenizers:
          clip: {path: $INPUTS/model, subfolder: tokenizer}
          short: {path: $INPUTS/model/tokenizer, max_length: 6, padding: longest}
    needs_models: true
  sdxl:
    dataset:
      source: *shards
      pipeline: {type: sdxl, augmentations: &resize_and_flip {resize_smallest_side: 24, horizontal_flip: true}}
  sdxl_aspect_buckets:
    dataset: {source: *shards, pipeline: {<<: *aspect_buckets, augmentations: {horizontal_flip: true}}}
  sdxl_precached_text:
    dataset:
      source: *shards
      pipeline: {type: sdxl, augmentations: *resize_and_flip, precached_text: true, true_original_size: true}
  precached_whole_dict:
    dataset: {source: *shards, pipeline: {type: precached}}
  precached_moments_filtered:
    dataset:
      source: *shards
      pipeline:
        type: precached
        first_stage_key: images_moments
        cond_stage_key: captions_encoded
        filterings: {resolution: {value: 60, method: smaller}}
  precached_clip:
    dataset:
      source: *shards
      pipeline: {type: precached, first_stage_key: images_moments, cond_stage_key: captions_clip_encoded}
  synthetic:
    dataset: {pipeline: {type: synthetic, center_crop_h_w: "8, 16", caption_dropout: 0.4}}
    approximate: [images]
  synthetic_encoded:
    dataset:
      pipeline:
        type: synthetic
        synthetic_data_length: 50
        center_crop_h_w: "16, 16"
        first_stage_key: images_moments
        cond_stage_key: captions_encoded
        context_dim: 4
    approximate: [images_moments, captions_encoded]
  bucketed_captions:
    dataset: {source: *captioned, pipeline: {<<: *prompts, placeholder_token: my-style}}
  bucketed_captions_tags:
    dataset: {source: *captioned, pipeline: {<<: *prompts, shuffle_tags: true, tag_drop_out: 0.3}}
  bucketed_captions_encoded:
    dataset:
      source: *captioned
      pipeline:
        <<: *prompts
        vae: *vae
        text_encoder: {path: $INPUTS/model, subfolder: text_encoder}
        include_cond: true
    loader: {batch_size: 2}
    approximate: [latent_sample, cond]
    needs_models: true
  bucketed_captions_random_latents:
    dataset:
      source: *captioned
      pipeline: {<<: *prompts, vae: *vae, latent_sampling_method: random, latent_sampling_std: 1.5}
    loader: {batch_size: 2}
    approximate: [latent_sample]
    needs_models: true
  class_conditional:
    dataset: {source: *listed, pipeline: {type: class_conditional, image_size: 16}}
  class_conditional_latents:
    dataset:
      source: {type: datalist, root: $INPUTS/latents, list_file: $INPUTS/latents.txt}
      pipeline: {type: class_conditional, names_file: $INPUTS/names.txt, negative_label: null}
  class_conditional_test_mode:
    dataset:
      pipeline: {type: class_conditional, test_mode: true, test_label_repeat: 2, latent_size: [4, 2, 2]}
      evaluation: true
    approximate: [noise]
  tokenizer_images:
    dataset: {source: *shards, pipeline: *titok}
  tokenizer_images_tanh_filtered:
    dataset:
      source: *shards
      pipeline:
        <<: *titok
        labels: text
        res_ratio_filtering: true
        token_budget: tanh
        normalize_mean: [0.485, 0.456, 0.406]
        normalize_std: [0.229, 0.224, 0.225]
    approximate: [laplacian_var]
  tokenizer_images_piecewise:
    dataset:
      source: *shards
      pipeline:
        {<<: *titok, labels: none, random_crop: false, token_budget: piecewise, mean_tokens: 7, laplacian_center: 600}
    approximate: [laplacian_var]
  pretokenized_lines:
    dataset: {source: *lines, pipeline: {type: pretokenized}}
  pretokenized_shards:
    dataset: {source: *shards, pipeline: {type: pretokenized, use_recap_prob: 0.5}}
    loader: {<<: *one_rank, batch_size: 8}

  # Users' code
  user_map:
    dataset: {source: *shards, pipeline: {<<: *text_image, map: "released.user_code:use_alt_text"}}
  user_image_pipeline:
    dataset: {source: *shards, pipeline: {type: "released.user_code:SuperResolution", size: 24, factor: 2}}
  user_image_pipeline_large_jpegs:
    dataset: {source: *large, pipeline: {type: "released.user_code:SuperResolution", size: 96}}
    loader: *one_rank
  user_mixin_large_jpegs:
    dataset: {source: *large, pipeline: {type: "released.user_code:LateResize", size: 96}}
    loader: *one_rank
  user_picture_steps:
    dataset: {source: *classes, pipeline: {type: "released.user_code:EveryPictureStep"}}
  user_accept_and_bucket:
    dataset: {source: *shards, pipeline: {type: "released.user_code:ByOrientation", min_aesthetic: 2}}
  user_draws:
    dataset: {pipeline: {type: "released.user_code:EveryDraw", count: 30, scratch_folder: /scratch}}
  user_subclass_of_built_in:
    dataset: {source: *shards, pipeline: {<<: *aspect_buckets, type: "released.user_subclasses:Shouting"}}
  user_subclass_of_built_in_selecting:
    dataset:
      source: *shards
      pipeline: {type: "released.user_subclasses:EvenKeys", augmentations: *resize_and_flip}
  torch_dataset:
    dataset:
      pipeline: &torch_dataset
        type: torch_dataset
        factory: released.user_code:GlobalDraws
        kwargs: {count: 30, root: /data/anywhere}
  torch_dataset_collate_fn:
    dataset:
      pipeline: {<<: *torch_dataset, collate_fn: "released.user_code:collate_with_a_draw", version: "2"}

  # Recorded with release 0.2.0
  recipe_on_class_folders:
    dataset:
      source: *classes
      pipeline: &classifier
        type: recipe
        batch:
          images:
            image: image
            steps: [{resize: 24}, {random_resized_crop: 16}, random_horizontal_flip, {normalize: {mean: 0.5, std: 0.5}}]
          labels: {integer: cls}
  recipe_on_a_folder:
    dataset: {source: {type: folder, root: $INPUTS/classes}, pipeline: *classifier}
  recipe_on_a_zip:
    dataset: {source: {type: folder, root: $INPUTS/classes.zip}, pipeline: *classifier}
  recipe_on_a_list:
    dataset: {source: *listed, pipeline: *classifier}
  recipe_on_shards:
    dataset:
      source: *shards
      pipeline: &captioned_recipe
        type: recipe
        batch:
          images: {image: image, steps: [{resize: 20}, {random_crop: 16}], dtype: uint8}
          captions: {text: txt, dropout: 0.3, shuffle_tags: true}
  recipe_on_compressed_shards:
    dataset: {source: *compressed, pipeline: *captioned_recipe}
  recipe_on_a_table:
    dataset:
      source: {type: table, files: $INPUTS/pairs/metadata.csv, where: score >= 0.5}
      pipeline: *captioned_recipe
  recipe_on_parquet:
    dataset: {source: {type: parquet, files: $INPUTS/columnar}, pipeline: *captioned_recipe}
    loader: {batch_size: 2}
  recipe_on_arrow:
    dataset: {source: {type: arrow, files: $INPUTS/columnar}, pipeline: *captioned_recipe}
    loader: {batch_size: 2}
  recipe_on_pairs:
    dataset:
      source: {type: folder, root: $INPUTS/pairs/images, paired: {mask: $INPUTS/pairs/masks}}
      pipeline:
        type: recipe
        batch:
          images: {image: image, steps: [{resize: 24}, {random_crop: 16}, random_horizontal_flip]}
          masks: {image: mask, follows: images, palette: indices, channels: 1, interpolation: nearest, dtype: uint8}
          captions: {text: txt}
  recipe_with_a_users_step:
    dataset:
      source: *classes
      pipeline:
        type: recipe
        batch:
          images: {image: image, steps: [{adm_crop: 16}, {"released.user_steps:posterize": {bits: 3}}, random_horizontal_flip]}
  recipe_on_videos:
    dataset:
      source: {type: folder, root: $INPUTS/videos}
      pipeline:
        type: recipe
        batch:
          clips: {video: video, frames: [5, 17], steps: [{resize: 16}, {random_crop: 16}], dtype: uint8}
          captions: {text: txt}
    loader: {<<: *one_rank, batch_size: 2}
  recipe_in_packs:
    dataset:
      source: *classes
      packing: {tokens: 40, patch_size: 8, mix_shapes: true}
      pipeline:
        type: recipe
        buckets: {max_pixels: 1024, step: 8}
        batch:
          patches: {image: image, steps: [fill_bucket, {patchify: 8}], dtype: uint8}
    loader: {batch_size: 1}
  recipe_on_a_mixture:
    dataset:
      source:
        type: mixture
        sources:
          web: {weight: 1, source: *shards}
          pairs: {weight: 1, source: {type: folder, root: $INPUTS/pairs/images}}
      pipeline:
        type: recipe
        buckets: {resolution: 32, step: 8}
        batch:
          images: {image: image, steps: [fill_bucket], dtype: uint8}
          captions: {text: txt}
    loader: {batch_size: 2}
  recipe_with_a_kept_tail:
    dataset: {source: *classes, pipeline: *classifier, drop_last: false}
    loader: {batch_size: 5}
  validation:
    dataset: {source: *classes, pipeline: *classifier}
  misread_hidden_folder:
    dataset: {source: {type: image_folder, root: $INPUTS/misread/hidden}, pipeline: *classifier}
    misread: true
  misread_numbered_classes:
    dataset: {source: {type: folder, root: $INPUTS/misread/numbered}, pipeline: *classifier}
    misread: true
  misread_missing_files:
    dataset: {source: {type: table, files: $INPUTS/misread/missing.csv, root: $INPUTS/pairs}, pipeline: *captioned_recipe}
    misread: true
  misread_short_videos:
    dataset:
      source: {type: folder, root: $INPUTS/videos}
      pipeline:
        type: recipe
        batch:
          clips: {video: [video, image], frames: [1, 17], steps: [{resize: 16}, {center_crop: 16}], dtype: uint8}
    loader: {<<: *one_rank, batch_size: 1}
    misread: true

  # New in 0.3.0
  mixture_with_shuffled_turns:
    dataset:
      source:
        type: mixture
        sources:
          web: {weight: 2, source: *shards}
          pairs: {weight: 1, source: {type: folder, root: $INPUTS/pairs/images}}
      pipeline: *captioned_recipe
    keeps_old_defaults: false
  order_weighted:
    dataset: {source: *shards, order: {weights: aesthetic}, pipeline: *captioned_recipe}
    keeps_old_defaults: false
  order_balanced_and_repeated:
    dataset: {source: *shards, order: {balance: language, repeats: 3}, pipeline: *captioned_recipe}
    keeps_old_defaults: false
  recipe_with_a_join:
    dataset:
      source: {type: folder, root: $INPUTS/pairs/images, join: {files: $INPUTS/pairs/metadata.csv, by: file_name}}
      pipeline: {type: recipe, batch: {captions: {text: txt}, scores: {number: score}}}
    keeps_old_defaults: false
  recipe_with_stored_jpegs:
    dataset:
      source: *classes
      pipeline:
        type: recipe
        batch:
          raw: {image: image, steps: [{resize: 12}, {random_crop: 8}], dtype: uint8}
          compressed: {image: image, steps: [{resize: 24}, {jpeg: 90}, {random_crop: 16}], dtype: uint8}
          labels: {integer: cls}
    keeps_old_defaults: false
