# Every key of the release's config outside the pipelines, whose keys are in expected/. It is only parsed.
server:
  host: 127.0.0.1
  port: 0
  workers: auto
  memory: 1GiB
  index_dir: index
  index_storage_options: {}
  token: a-token-that-no-server-uses
  token_file: null
  tls: {cert: cert.pem, key: key.pem, client_ca: ca.pem}
  insecure: false
  status_port: 0
  log_format: json
  register: servers
  advertise: 127.0.0.1
  drain_seconds: 20
  stuck_seconds: 120
datasets:
  train:
    source:
      type: mixture
      sources:
        classes:
          weight: 1
          source:
            <<: &any_source {version: "2", snapshot: stored, where: [], exclude: [a], exclude_file: b.txt}
            type: image_folder
            root: classes
        captioned:
          weight: 1
          source: {<<: *any_source, type: caption_folder, root: captioned, word_regex: "[a-z]+", word_join: " "}
        listed:
          weight: 1
          source:
            <<: *any_source
            type: datalist
            root: classes
            list_file: images.txt
            names_file: names.txt
            storage_options: {}
        lines:
          weight: 1
          source: {<<: *any_source, type: jsonl, path: tokens.jsonl, storage_options: {}}
        shards:
          weight: 1
          source:
            <<: *any_source
            type: webdataset
            shards: shards
            local_root_path: local
            storage_options: {}
            spool_dir: spool
            spool_size: 1GB
    pipeline: {type: pyramid_flow}
    order: {type: block, run: 4, same_bucket_per_step: false}
    evaluation: false
    shuffle: true
    drop_last: false
    pad: true
    samples_per_epoch: 100
    on_error: substitute
    deny: [a]
    cache: {size: 8Gi, dir: cache}
