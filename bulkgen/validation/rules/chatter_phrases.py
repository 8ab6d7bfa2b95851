"""What models say about their task, as regular expressions for one sentence in lower case with single spaces."""

from typing import NamedTuple


class LanguagePhrases(NamedTuple):
    here_is: str
    # Words for the model's work that copy seldom uses. After `here_is` they are chatter.
    task_nouns: str
    # Words for a text that copy also uses. They are chatter only in an opening `here_is` that ends with a colon.
    text_nouns: str
    # Sentences that are chatter wherever they stand, matched from their start.
    sentences: list[str]
    # The contents of square brackets that were left to be filled in.
    placeholders: str


# The article and adjectives before a noun. The words that are left out would begin another phrase.
FEW_WORDS = r"(?:(?!(?:that|which|beyond|with|without|for|in|of|qui|sans|que|sin|ohne) )[\w'-]+,? ){0,4}?"
# These are no chatter alone, because the answer to a customer's question may begin with them.
ASSENT = (
    "sure(?: thing)?|certainly|of course|absolutely|okay|ok|alright|great|got it|understood|no problem|"
    "natürlich|gerne?|sehr gerne?|klar|selbstverständlich|sicher|bien sûr|certainement|d'accord|avec plaisir|"
    "claro(?: que s[íi]m?)?|por supuesto|certo|certamente|com certeza|natuurlijk|zeker|oczywiście|jasne|självklart|"
    "visst|absolut|конечно|elbette|tabii(?: ki)?|好的|当然(?:可以)?|當然|はい|もちろん(?:です)?|물론(?:입니다|이죠)|네"
)
NOTE = "(?:please )?note(?: that)?|however|unfortunately|hinweis|remarque|nota|opmerking|uwaga|примечание"
# In brackets, these are a label at the start of a line, and a placeholder elsewhere.
LABELS = (
    "size|material|dimensions|colou?r|price|type|description|(?:key )?(?:features?|benefits?)|farbe|couleur|colore|"
    "kleur|cor"
)

_TEXT = "(?:description|translation|text|copy|draft|summary|response|wording|rewrite|listing|title)s?"
_REVISION = (
    r"(?:changes?|(?:adjust|modif|revis|tweak|edit|rewr|rephras|refin)\w*|alternatives|variations|anything else|"
    r"(?:another|different|shorter|longer) (?:version|tone)|(?:it|this) (?:shorter|longer|more)|me to|"
    r"(?:further|more|additional|other) (?:help|assistance|requests|questions))\b"
)
_WRITE = "(?:write|create|generate|provide|produce|translate|describe|rewrite|craft|summari[sz]e|fulfill?|complete)"
_INPUT = r"(?:(?:product|input|json|source) )?(?:data|information|details|specifications?|specs|json|input|text)\b"

# These are chatter only at the start of a text.
OPENINGS = [
    "(?:sure|sure thing|certainly|happy to help)[.!]$",
    r"(?:sure|certainly|of course|absolutely|okay)[,:] (?:here(?: is|'s| are| you go)|i(?: can|'ll| will|'d))\b",
    r"here (?:you go:|(?:you go|it is)[:!]$)",
    r"here(?: is|'s) (?:one|my take|what i came up with).{0,30}:$",
    r"the (?:\w+ )?translation (?:of .{1,200}|into \w+ )?(?:is|would be)\b",
    r"(?:the user|you) (?:wants|is asking|asks|asked|has asked|have asked) (?:me|for a (?:\w+ )?description)\b",
    rf"(?:let me|i will|i'll|i need to|i can) (?:help you )?{_WRITE} {FEW_WORDS}{_TEXT}\b",
    "承知(?:いた)?しました|かしこまりました",
    # A repair tells the model that it was wrong, so its next answer may begin with one of these.
    r"(?:understood|got it|my apologies|i apologi[sz]e)[.!]$",
    r"you(?:'re| are) (?:absolutely )?(?:right|correct)[,!] (?:i apologi[sz]e|my (?:apologies|mistake)|sorry)",
    r"thanks?(?: you)? for (?:the (?:correction|clarification)|pointing (?:that|this|it) out|catching that)",
    r"apologies for the (?:confusion|mistake|error|oversight)[.!]",
    r"(?:entschuldigung|entschuldigen sie|entschuldige) (?:bitte )?(?:für )?(?:den fehler|die verwirrung)[.!]",
    r"(?:je suis )?(?:désolée?|je m'excuse|toutes mes excuses) pour (?:l'|cette )erreur ?[.!]",
    r"(?:disculpa|disculpe|perdón|lo siento) (?:por )?(?:el error|la confusión)[.!]",
    r"(?:mi scuso|scusa) per l'errore[.!]|(?:desculpe|peço desculpas?) pelo erro[.!]",
    rf"(?:corrected|revised|rewritten|shortened|translated) (?:product )?(?:answer|{_TEXT}) ?:",
    r"(?:corrected|revised|rewritten|shortened|translated) version ?:$",
    r"(?:(?:english|french|german|spanish|italian|dutch|portuguese) )?translation ?:$",
]

# These are chatter anywhere in a sentence.
REMARKS = [
    r"as an? (?:ai|artificial intelligence|(?:ai |large )?language model)(?: model| assistant| \w+ by \w+)?,? i\b",
    rf"(?:in|based on|from|according to) the (?:(?:given|provided) {_INPUT}|(?:data|json) (?:provided|given)\b(?! by))",
    r"(?:data|information|details|specifications) you(?: have|'ve)? (?:provided|gave)(?:,| do(?:es)?(?: not|n't))",
    r"my (?:knowledge cut-?off|training data|last (?:knowledge|training) update)",
]

_ENGLISH = LanguagePhrases(
    here_is=r"here(?: is|'s| are)|below (?:is|are|you(?:'ll| will) find)|the following is",
    task_nouns=(
        # A bookshop may say "Here is a new translation of the Odyssey."
        r"\b(?:descriptions?|translations?(?! of (?!.*(?:text|description|:$)))|"
        r"rewrite|json|(?:product|marketing|ad) copy|my attempt|"
        r"draft(?= (?:for|of) your)|text(?= you (?:asked|requested))|"
        rf"(?:revised|rewritten|translated|corrected|edited|shortened|requested) (?:version|{_TEXT}))"
    ),
    text_nouns=(
        rf"\b(?:{_TEXT}|paragraphs?|bullet points|taglines?|headlines?|slogans?|captions?|answer|output|html|"
        r"version(?! of (?!.*(?:text|description)))|(?:blog|media) post|you (?:asked|requested))"
    ),
    sentences=[
        rf"(?:(?:please|just|and|feel free to) )?let me know (?:if|whether|should) .{{0,80}}?\b{_REVISION}",
        rf"if you(?:'d| would)? (?:like|need|want) .{{0,40}}?\b{_REVISION}.{{0,60}}(?:let me know|just ask|i can)",
        r"(?:please )?let me know (?:what you think|if (?:this|that) (?:works|meets|helps|is what|is ok))",
        r"let me know if you need (?:any )?more (?:information|details)|feel free to ask if you need anything else",
        rf"if you(?:'d| would)? (?:like|want),? i can (?:also )?{_WRITE} {FEW_WORDS}(?:{_TEXT}|version)\b",
        rf"(?:would you like|do you want|want) me to (?:also )?(?:{_WRITE}|{_REVISION}|make (?:it|this|any)|"
        r"shorten|expand|suggest|draft|add (?:more|any))",
        r"would you like (?:any (?:changes|revisions|edits)|an? (?:shorter|longer|different) (?:description|text))",
        r"would you like (?:an? (?:shorter|longer)|another) version\?",
        r"i(?:'ve| have)? (?:removed|replaced|omitted|left out|avoided) (?:the|all|any) (?:\w+ )?"
        r"(?:words?|numbers?|phrases?|claims?|markdown)\b",
        r"is there anything else (?:i can|you(?:'d| would) like me)",
        r"(?:i )?hope (?:this|that) helps(?:[.!,]|$)",
        rf"i hope (?:this|that|the|you like th\w+) (?:(?:\w+ ){{0,2}}{_TEXT}\b|meets your|is what you)",
        r"i hope (?:you find (?:this|it)|this is) (?:helpful|useful)[.!]",
        rf"(?:please )?feel free to (?:adjust|modify|edit|tweak|adapt|revise) {FEW_WORDS}{_TEXT}\b(?! on)",
        r"feel free to (?:adjust|modify|edit|tweak|adapt|revise) (?:it |this )?"
        r"(?:as needed|to (?:\w+ ){1,2}your brand)",
        r"as an (?:ai|ai language model|artificial intelligence)(?:,|[.!]?$)",
        r"i(?:'m| am) (?:just |only )?an? (?:ai|(?:large )?language model)(?![\w-])",
        r"i(?:'d| would|'ll| will|'m| am)(?: be)? (?:happy|glad) to (?:help(?: you)?(?: with that)?[.!]|"
        rf"(?:help (?:you )?)?{_WRITE} {FEW_WORDS}{_TEXT}\b)",
        r"(?:i(?:'m| am) sorry|sorry|i apologi[sz]e|my apologies),? (?:but )?(?:i (?:can't|cannot|don't have|do not "
        r"have|am unable)|i'm (?:unable|not able)|"
        r"for the (?:confusion|mistake|error|oversight)|you (?:haven't|didn't))",
        rf"i(?: cannot| can't|(?: am|'m) (?:unable|not able) to) (?:(?:help|assist) with (?:that|this)|{_WRITE} "
        rf"{FEW_WORDS}(?:{_TEXT}|request|content|information)\b)",
        r"i(?: cannot| can't|(?: am|'m) (?:unable|not able) to) (?:see|view|access|open) .{0,20}(?:image|link)",
        r"based on the (?:\w+ )?(?:information|details|specifications) (?:you )?(?:provided|given),",
        r"i (?:don't|do not) have (?:access to|(?:enough|any|sufficient|specific) (?:information|details|data))",
        r"(?:could you |can you )?(?:please )?provide (?:me with |more |the )(?:\w+ ){0,2}"
        r"(?:information|details|text|data|name).{0,60}(?:so (?:that )?i can|you(?:'d| would) like me|the product)",
        r"i(?:'ve| have)? (?:kept|rewritten|rewrote|revised|shortened|translated|written|removed|adjusted|updated) "
        rf"(?:the|this|your) (?:following )?(?:product )?(?:{_TEXT}|tone|html|placeholders)\b",
        r"(?:this|the above) (?:product )?(?:description|translation|rewrite) (?:is (?:based|under|within|about|"
        r"optimi|written|designed|\d)|highlights|focuses|emphasi[sz]es|uses|includes|keeps|maintains|aims|avoids)",
        r"the (?:(?:given|provided) (?:data|information|json)|(?:data|information) provided) (?:does|lacks|is missing)",
        r"no (?:\w+ ){0,2}(?:information|details|data|specifications) (?:is|are|was|were) (?:provided|given)\b",
        r"(?:word|character) count: ?\d{1,3}(?: words| characters)?(?:\)|$)|\d{1,3} (?:words|characters)\)$",
        r"as (?:you )?requested, (?:here|i)\b",
    ],
    placeholders=(
        r"(?:insert|enter|add your|your) (?!\d).+|.+ here|placeholder.*|\w+ name|name of .+|tbd|todo|xx+|"
        r"(?:(?:product|brand|company|store|shop|business|customer|model|item|website|contact|phone|recipient)"
        r"(?:'s)? ?)?(?:name|number|url|link|address|title|description|type|category|info|information)|"
        r"product|brand|company|price|colou?r|size|material|dimensions|date|city|location|website|email(?: address)?|"
        r"(?:key )?(?:feature|benefit|keyword)s?(?: \d)?|target audience|call to action"
    ),
)

LANGUAGES = [
    _ENGLISH,
    LanguagePhrases(  # German
        here_is="hier (?:ist|sind|kommt|folgt)|anbei|nachfolgend (?:finden sie|findest du)",
        task_nouns=r"\w{0,20}beschreibung|übersetzung|produkttext|(?:überarbeitet|übersetzt)e\w? (?:text|fassung)",
        text_nouns="text|zusammenfassung|entwurf|vorschlag|titel",
        sentences=[
            r"(?:lass(?:en sie)? (?:es )?mich (?:\w+ )?wissen|(?:sag|gib|\w+en sie) (?:mir )?(?:\w+ )?bescheid)"
            ".{0,80}(?:änderung|anpass|ändern|weitere hilfe)",
            "(?:wenn|falls) .{0,60}(?:änderung|anpassung).{0,60}(?:mich (?:\\w+ )?wissen|mir (?:\\w+ )?bescheid)",
            "ich hoffe, (?:das|dies|diese beschreibung|der text) (?:hilft|entspricht)",
            r"(?:möchtest du|möchten sie), dass ich|soll ich (?:den text|die \w*beschreibung)",
            r"als (?:ki|künstliche intelligenz|(?:ki-)?sprachmodell|ki-modell|ki-assistent),? \w+ ich\b",
            "(?:es )?tut mir leid, (?:aber )?ich (?:kann|habe)",
        ],
        placeholders=r"(?:produkt|marken|firmen|shop)?name|marke|preis|farbe|.+ einfügen|(?:ihr|dein)e? \w+",
    ),
    LanguagePhrases(  # French
        here_is="voici|voilà|vous trouverez ci-dessous",
        task_nouns="description|descriptif|traduction|fiche produit|(?:texte|version) (?:traduit|révisé|corrigé)e?",
        text_nouns="texte|résumé|proposition|titre",
        sentences=[
            "(?:n'hésite[sz]? pas à me|(?:dites|dis|faites|fais)[- ](?:le[- ])?moi).{0,80}(?:modifi|ajust|changement)",
            "si (?:vous|tu) .{0,60}(?:modifi|ajust|changement).{0,60}(?:pas à me|-moi)",
            "j'espère que (?:cela|ça|cette description|ce texte) (?:vous |te |t')?(?:aide|convien|répond)",
            "(?:souhaitez|voulez)-vous que je|veux-tu que je",
            "en tant qu(?:'ia|'intelligence artificielle|e modèle d[e']\\w* ?\\w*|'assistant ia),? j[e']",
            "(?:je suis )?désolée?, (?:mais )?je (?:ne peux|n'ai pas)",
        ],
        placeholders="nom(?: d[eu] .+)?|marque|prix|couleur|ins[ée]re[rz] .+|votre .+",
    ),
    LanguagePhrases(  # Spanish
        here_is="aquí (?:tienes?|está|te (?:dejo|presento)|va)|a continuación,? (?:te |se |le )?(?:presento|presenta)",
        task_nouns="descripción|traducción|(?:texto|versión) (?:traducid|revisad|corregid)[oa]",
        text_nouns="texto|resumen|propuesta|título",
        sentences=[
            "(?:avísame|házmelo saber|hazme saber|hágame saber|déjame saber|dime) si "
            ".{0,80}(?:cambi|ajust|modific|algo más)",
            "si .{0,60}(?:cambi|ajust|modific|algo más).{0,60}(?:avísame|házmelo saber|dímelo|decírmelo|pedírmelo)",
            "espero que (?:esto|esta descripción|te sirva|te sea (?:útil|de ayuda))",
            "(?:quieres|te gustaría) que (?:lo |la )?(?:ajuste|modifique|acorte|traduzca|reescriba)",
            r"como (?:una? )?(?:ia|inteligencia artificial|modelo de (?:lenguaje|ia)[\w ]{0,30}),? no (?:puedo|tengo)",
            "lo siento, (?:pero )?no (?:puedo|tengo)",
        ],
        placeholders="nombre(?: del? .+)?|marca|precio|insertar? .+|(?:tu|su) .+",
    ),
    LanguagePhrases(  # Italian
        here_is="ecco(?:ti)?|di seguito",
        task_nouns="descrizione|traduzione|testo (?:tradotto|rivisto)|versione (?:tradotta|rivista)",
        text_nouns="testo|riassunto|proposta|titolo",
        sentences=[
            "(?:fammi|fatemi|mi faccia) sapere se .{0,80}(?:modific|cambi|altro)",
            "se .{0,60}(?:modific|cambi|altro).{0,60}(?:fammelo|fammi|farmelo) sapere",
            "spero (?:che )?(?:quest[oa] (?:descrizione )?)?(?:ti |vi )?(?:sia (?:utile|d'aiuto|di aiuto)|aiuti)",
            r"(?:come|in quanto) (?:ia|intelligenza artificiale|modello (?:linguistico|di linguaggio)),? "
            r"non (?:posso|ho)\b",
            r"mi dispiace, (?:ma )?non (?:posso|ho)\b",
        ],
        placeholders="nome(?: .+)?|prezzo|colore|inseri(?:re|sci) .+",
    ),
    LanguagePhrases(  # Portuguese
        here_is="aqui (?:está|estão|vai|tem)|segue(?: abaixo)?|eis",
        task_nouns="descrição|tradução|(?:texto|versão) (?:traduzid|revisad)[oa]",
        text_nouns="texto|resumo|sugestão|título",
        sentences=[
            "(?:me avise|avise-me|me diga|diga-me) se .{0,80}(?:alter|ajust|mudan|algo mais|mais alguma)",
            "se .{0,60}(?:alter|ajust|mudan|algo mais|mais alguma).{0,60}(?:me avis|avise-me|só (?:avisar|pedir))",
            "espero (?:que (?:isso|isto|esta descrição) ajude|ter ajudado)",
            "como (?:uma? )?(?:ia|inteligência artificial|modelo de linguagem),? (?:eu )?não (?:posso|tenho|consigo)",
            "(?:desculpe|sinto muito), (?:mas )?(?:eu )?não (?:posso|tenho|consigo)",
        ],
        placeholders="preço|cor|ins(?:erir|ira) .+|(?:seu|sua) .+",
    ),
    LanguagePhrases(  # Dutch
        here_is="hier (?:is|zijn|volgt)|hieronder (?:staat|volgt|vind je|vindt u)",
        task_nouns=r"\w{0,20}(?:beschrijving|omschrijving)|vertaling|producttekst|(?:vertaalde|herschreven) tekst",
        text_nouns="tekst|samenvatting|voorstel|titel",
        sentences=[
            r"laat (?:het )?(?:me|mij) (?:\w+ )?weten .{0,80}(?:aanpass|wijzig|verander)",
            "ik hoop dat dit (?:je |u )?helpt|wilt? (?:je|u) dat ik",
            r"als (?:ai|(?:ai-)?taalmodel),? \w+ ik\b",
            "(?:het spijt me|sorry), (?:maar )?ik kan",
        ],
        placeholders="(?:product|merk|bedrijfs)?naam|merk|prijs|kleur|.+ invoegen",
    ),
    LanguagePhrases(  # Swedish, Danish and Norwegian
        here_is="här (?:är|kommer)|her (?:er|kommer)",
        task_nouns=r"\w{0,20}beskriv(?:ning|else)n?(?:en)?|översättning(?:en)?|overs[æe]ttelsen?",
        text_nouns="te(?:x|ks)t(?:en)?|förslag|forslag",
        sentences=["(?:säg till|låt mig veta|sig til|lad mig vide|si ifra|gi meg beskjed) .{0,80}(?:[äæe]ndr|juster)"],
        placeholders="(?:produkt|företags|firma)?na[mv]n|varumärke|pris",
    ),
    LanguagePhrases(  # Polish
        here_is="oto|poniżej (?:znajduje się|znajdziesz|przedstawiam)",
        task_nouns="opisu?|tłumaczenie|przetłumaczony tekst",
        text_nouns="tekst|propozycja|podsumowanie",
        sentences=[
            "daj(?: mi)? znać,? .{0,80}(?:zmian|zmieni|popraw)",
            "mam nadzieję, że (?:to pomoże|ten opis)",
            "jako (?:model językowy|sztuczna inteligencja|ai),? nie (?:mogę|mam)|przepraszam, (?:ale )?nie mogę",
        ],
        placeholders="nazwa(?: .+)?|marka|cena|wstaw .+",
    ),
    LanguagePhrases(  # Russian
        here_is="вот|ниже (?:приведен|представлен)о?",
        task_nouns="описани[ея]|перевод",
        text_nouns="текста?",
        sentences=[
            "дай(?:те)?(?: мне)? знать,? .{0,80}(?:измен|правк|доработ)",
            "если .{0,60}(?:измен|правк|доработ).{0,60}дай(?:те)?(?: мне)? знать",
            "надеюсь, это (?:поможет|описание)",
            r"как (?:ии|языковая модель|искусственный интеллект),? я\b|извините, (?:но )?я не могу",
        ],
        placeholders="название(?: .+)?|бренд|цена|(?:вставьте|укажите) .+",
    ),
    LanguagePhrases(  # Turkish
        here_is="işte",
        task_nouns="ürün açıklaması|çeviri(?:si|niz)?",
        text_nouns="açıklama(?:sı)?|metin|metni",
        sentences=["bir yapay zek[aâ] (?:dil )?(?:modeli )?olarak|umarım (?:bu )?yardımcı olur"],
        placeholders="(?:ürün|marka|şirket) ad[ıi]",
    ),
    LanguagePhrases(  # Chinese
        here_is="以下是|下面是|这是|這是",
        task_nouns="描述|翻译|翻譯|文案",
        text_nouns="介绍|介紹|文本|摘要",
        sentences=[
            "(?:以下|下面)是.{0,40}(?:描述|翻译|翻譯|文案)",
            "如(?:果|需|有).{0,30}(?:修改|调整|調整).{0,30}告[诉訴]我(?![们們])",
            "作[为為](?:一[个個名])?(?:ai|人工智能|语言模型|語言模型)(?:语言模型|語言模型|助手)?[,，]我(?![们們])",
            "很?抱歉[,，]我(?:无法|無法|不能)|希望[这這].{0,12}[对對][你您]有所?[帮幫]助",
        ],
        placeholders="(?:[产產商]品|品牌|公司)名[称稱]?|请?(?:插入|填写).+",
    ),
    LanguagePhrases(  # Japanese
        here_is="以下[はがに]|こちら[はが]",
        task_nouns="説明文|翻訳|紹介文",
        text_nouns="商品説明|文章|要約",
        sentences=[
            "(?:以下[はがに]|こちらが).{0,40}(?:説明文|翻訳|紹介文|商品説明)(?:です|になります|を作成)",
            ".{0,20}(?:修正|調整).{0,20}(?:必要|あれば).{0,20}(?:お知らせ|教えて)ください",
            "(?:私は)?(?:ai|人工知能)(?:言語モデル|アシスタント)?(?:として、私|なので|ですので)|ai言語モデルとして",
        ],
        placeholders="(?:製品|ブランド|会社)名|.+を(?:入力|挿入)",
    ),
    LanguagePhrases(  # Korean
        here_is="다음은|아래는",
        task_nouns="번역",
        text_nouns="설명|요약",
        sentences=[
            "(?:다음은|아래는).{0,40}(?:제품 설명|상품 설명|번역)입니다",
            "수정.{0,20}필요.{0,20}(?:알려|말씀해) ?주세요|(?:저는 )?ai 언어 ?모델",
        ],
        placeholders="(?:제품|상품|브랜드|회사) ?(?:명|이름)",
    ),
]
