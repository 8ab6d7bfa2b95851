"""Tests for the rule `no_chatter`."""

from bulkgen.validation.rules import RULES

RULE = RULES["no_chatter"](True)

CHATTER = """
Certainly! The kettle boils fast.
Of course, here's a punchy one for your kettle.
Okay. Here is a short summary:
Here's a 50-word product description for the Arlo kettle:
**Here is the revised text:**
<p>Below is the French translation.</p>
Here are three taglines:
Here is the text you asked for.
Happy to help! It boils fast.
It boils fast. If you'd like, I can also write a shorter version.
The [Kettle Name] boils fast.
Of course! Here's one:
You are right. Here is the corrected description:
Here's a version without numbers:
It boils fast. (3 words)
It boils fast. Let me know what you think!
The {Product Name} comes in [color].
It boils fast. Let me know if you'd like me to adjust the tone!
It boils fast. Let me know if you need anything else.
It boils fast. If you need any changes, just let me know.
It boils fast. Would you like me to make it shorter?
It boils fast. I hope this helps!
It boils fast. Feel free to modify this description to suit your shop.
It boils fast. (Word count: 3)
It boils fast. Note: I have kept the description short.
It boils fast. This description highlights the main features.
As an AI language model, I have no opinion on kettles.
Unfortunately, as an AI I cannot taste tea.
I'm sorry, but I can't help with that.
I apologize for the mistake. It boils fast.
I cannot write a description without more details.
I'd be happy to help! Please provide the product details so I can start.
The colour is not mentioned in the provided data.
Based on the given information, it boils fast.
<think>A kettle.</think> It boils fast.
It boils fast.<|im_end|>
Order from [Your Company Name] today.
The [product_name] by [BRAND] costs [insert price].
Understood. It boils fast.
You're right, I apologize. It boils fast.
Apologies for the confusion. It boils fast.
Thank you for pointing that out. It boils fast.
**Revised description:** It boils fast.
Corrected version:
French translation:
It boils fast. Note: I removed the word "best".
It boils fast. (I have removed the number 45.)
It boils fast. Would you like a shorter version?
Entschuldigung für den Fehler. Er kocht schnell.
Désolé pour l'erreur. Elle chauffe vite.
Disculpa el error. Hierve rápido.
Gerne! Hier ist die Produktbeschreibung für den Wasserkocher:
Er kocht schnell. Lass mich wissen, wenn du Änderungen möchtest.
Als KI-Sprachmodell kann ich das nicht beurteilen.
Der [Produktname] kocht schnell.
Bien sûr ! Voici une description du produit :
Elle chauffe vite. N'hésitez pas à me dire si vous souhaitez des modifications.
En tant qu’IA, je ne peux pas goûter.
La [Nom du produit] chauffe vite.
¡Claro! Aquí tienes la descripción del producto:
Hierve rápido. Avísame si necesitas algún cambio.
Certo! Ecco una descrizione del prodotto:
Claro, aqui está a tradução:
Natuurlijk! Hier is de productbeschrijving:
Här är en produktbeskrivning:
Oczywiście! Oto opis produktu:
Конечно! Вот описание товара:
İşte ürün açıklaması:
好的，以下是产品描述：
作为一个AI语言模型，我无法品尝。
はい、以下は商品の説明文です。
다음은 제품 설명입니다.
"""
COPY = """
Here is a kettle for small kitchens.
Here's the thing: it boils fast.
Here are the key features:
Here's why you'll love it:
Here is a compact version of our classic kettle:
Here's a texture you will want to touch:
Here is the text that changed physics.
Here is a scent that defies description.
Here's a kettle beyond description.
Sure, it's small, but it boils fast.
Sure-footed on any trail. Certainly our lightest boot.
Absolutely! It is dishwasher safe.
Of course, it is dishwasher safe.
Let us know if you would like a different size.
Each mug is made by hand. Let me know if you'd like it gift wrapped.
Feel free to adjust the straps as needed.
As an AI-powered camera, it follows your pet.
As an AI assistant, Nova answers your questions.
As an air purifier, it is silent.
I can't recommend it enough. I cannot describe how soft it is.
I hope you enjoy it as much as I do.
Assemble it with the provided tools and the instructions provided.
The app draws charts from the data provided by the sensor.
Note: colours may vary.
Revised version: now with a longer cord.
Translation: 40 languages, offline.
You're right, kettles should be quiet.
Understood by children and adults alike.
Here is a new translation of the Odyssey.
- [Material] Brushed steel
It is engraved with the provided text, and cut to the given specifications.
Would you like me to gift wrap it?
Mugs [2 Pack] [NEW] [Blu-ray] [1] [sic], see [link](https://example.com).
Hello {name}, your {{ product }} is here.
Hier ist ein Wasserkocher für kleine Küchen. Natürlich ist er leise.
Voici une bouilloire pour les petites cuisines. N'hésitez pas à nous contacter.
Voici ses atouts :
Aquí tienes la mochila perfecta. Claro y luminoso.
Ecco la borsa che cercavi.
Oto czajnik do małej kuchni.
Вот чайник для маленькой кухни.
这是一款适合小厨房的水壶。如需调整尺寸，请告诉我们。
こちらは小さなキッチン向けのケトルです。
"""


def test_chatter_fails():
    assert [text for text in CHATTER.strip().splitlines() if not RULE.check(text)] == []


def test_copy_that_resembles_chatter_passes():
    assert [text for text in COPY.strip().splitlines() if RULE.check(text)] == []


def test_the_excerpts_are_the_offending_sentences_and_placeholders():
    findings = RULE.check("Sure! Here is the copy:\n\nThe [Brand] kettle holds 1.7 l.\n\nHope this helps!")
    assert [finding.excerpts for finding in findings] == [
        ("Sure!", "Here is the copy:", "Hope this helps!"),
        ("[Brand]",),
    ]
