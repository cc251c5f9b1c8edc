"""The settings and tensors of the models that make_model.py imitates.

Blocks add little to the residual, so that a token's topic lasts to the head. In a loud model the
mixers add enough for a mistake in them to show in the logits.
"""

from shapes import deepseek, deepseek41, flash_next, glm, gpt_oss, qwen3, qwen35
from shapes.common import Options

__all__ = ["SHAPES", "Options"]

SHAPES = {
    "qwen3-30b": qwen3.QWEN3_30B,
    "qwen3.6-35b": qwen35.QWEN36_35B,
    "qwen3.8-27b": qwen35.QWEN38_27B,
    "flash-next": flash_next.FLASH_NEXT,
    "deepseek-v4": deepseek.DEEPSEEK_V4,
    "deepseek-v4.1": deepseek41.DEEPSEEK_V41,
    "glm-5.3-flash": glm.GLM53_FLASH,
    "gpt-oss-120b": gpt_oss.GPT_OSS_120B,
}
