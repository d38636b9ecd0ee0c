"""Ask a local vision model about a picture. EUQ checks each answer with no second call.

Needs the local extra, and downloads the model on first use.
"""

import base64
import io
from pathlib import Path

from langchain_core.prompts import ChatPromptTemplate
from PIL import Image, ImageDraw

from guardrail.adapters.langchain import AdapterChatModel, guarded
from guardrail.adapters.transformers import TransformersModel

picture, png = Image.new("RGB", (384, 384), "white"), io.BytesIO()
ImageDraw.Draw(picture).ellipse((72, 72, 312, 312), fill="red")
picture.save(png, "PNG")
image = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"

parts = [{"type": "image_url", "image_url": "{image}"}, {"type": "text", "text": "{question}"}]
model = AdapterChatModel(
    model=TransformersModel("HuggingFaceTB/SmolVLM-256M-Instruct"), max_tokens=8
)
policy = Path(__file__).parent / "policies/drawings.yaml"
chain = guarded(ChatPromptTemplate([("human", parts)]) | model, policy)

for question in ("What colour is the circle?", "In which year was this drawn?"):
    reply = chain.invoke({"image": image, "question": question})
    decision = reply.response_metadata["guardrail"]
    print(f"{question}\n  {reply.text}\n  {decision['action']}: {decision['reason']}")
