"""Pipelines, by the `type` that a config gives them. Each is imported only when a config names it."""

PIPELINE_TYPES = {
    "recipe": "batchserver.pipelines.recipe.pipeline:Recipe",
    "pyramid_flow": "batchserver.pipelines.pyramid.flow:PyramidFlow",
    "text_image": "batchserver.pipelines.nemo.text_image:TextImage",
    "sdxl": "batchserver.pipelines.nemo.sdxl:Sdxl",
    "precached": "batchserver.pipelines.nemo.precached:Precached",
    "synthetic": "batchserver.pipelines.nemo.synthetic:Synthetic",
    "bucketed_captions": "batchserver.pipelines.bucketed_captions:BucketedCaptions",
    "class_conditional": "batchserver.pipelines.class_conditional:ClassConditional",
    "tokenizer_images": "batchserver.pipelines.titok.tokenizer_images:TokenizerImages",
    "pretokenized": "batchserver.pipelines.titok.pretokenized:Pretokenized",
    "torch_dataset": "batchserver.pipelines.torch_dataset:TorchDataset",
}
