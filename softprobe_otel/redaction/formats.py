"""Credentials that their own form gives away: vendors' keys, private keys, and the secret parts of URLs."""

import functools
import re
import string
from typing import NamedTuple


class Format(NamedTuple):
    """One kind of credential.

    It is one of `starts`, which are literals separated by `|`, and then `rest`. A group in `rest` marks the secret
    part. In `example`, `{20}` stands for 20 random letters and digits, `{20x}` for hex, `{20d}` for digits, `{20U}`
    for capitals and digits, and `{20a}` for letters.
    """

    name: str
    starts: str
    rest: str
    example: str


_A, _W, _X, _B = "[A-Za-z0-9]", r"[\w-]", "[0-9a-f]", r"(?:[A-Za-z0-9+/]|\\/)"
_GAP = r"""(?:\s|\\+[rnt]|\\*["'](?:\s|\\+[rnt]|\+)++\\*["'])"""  # between two lines of a key
# Each ends the run of A, or the search would stop at every byte of zeros in base64.
_X_STARTS = "|".join("A" * 21 + last for last in string.ascii_uppercase[1:] + string.ascii_lowercase + string.digits)
_PEM = r"[\w\s+/=\\:,.()-]{60,16000}?-----END [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"

FORMATS = tuple(
    Format(*row)
    for row in (
        # Models and their tools
        ("sk- key", "sk-", rf"(?={_W}{{0,200}}{_A}{{20}}|(?:proj|ant|svcacct|admin|lf)-){_W}{{32,}}", "sk-proj-{48}"),
        ("Hugging Face token", "hf_|api_org_", rf"{_A}{{30,40}}(?!\w)", "hf_{34a}"),
        ("Groq key", "gsk_", rf"{_A}{{40,}}", "gsk_{52}"),
        ("xAI key", "xai-", rf"{_A}{{60,}}", "xai-{80}"),
        ("Perplexity key", "pplx-", rf"{_A}{{40,}}", "pplx-{48}"),
        ("Replicate token", "r8_", rf"{_A}{{37,40}}(?!\w)", "r8_{37}"),
        ("Cerebras key", "csk-", rf"{_A}{{40,}}", "csk-{48}"),
        ("Fireworks key", "fw_", rf"{_A}{{22,}}", "fw_{24}"),
        ("Together key", "tgp_v1_", rf"{_W}{{40,}}", "tgp_v1_{43}"),
        ("NVIDIA key", "nvapi-", rf"{_W}{{60,}}", "nvapi-{64}"),
        ("LangSmith key", "lsv2_pt_|lsv2_sk_", rf"{_X}{{32}}_{_X}{{10}}", "lsv2_pt_{32x}_{10x}"),
        ("LlamaCloud key", "llx-", rf"{_A}{{40,}}", "llx-{48}"),
        ("Pinecone key", "pcsk_", r"\w{50,}", "pcsk_{6}_{63}"),
        ("Tavily key", "tvly-", rf"(?:dev-|prod-)?{_W}{{30,}}", "tvly-dev-{32}"),
        ("Jina key", "jina_", rf"{_W}{{50,}}", "jina_{60}"),
        ("Firecrawl key", "fc-", rf"{_X}{{32}}(?!{_W})", "fc-{32x}"),
        ("E2B key", "e2b_", rf"{_X}{{40}}", "e2b_{40x}"),
        ("Apify token", "apify_api_", rf"{_A}{{30,}}", "apify_api_{36}"),
        ("Weights & Biases key", "wandb_v1_", r"\w{60,}", "wandb_v1_{77}"),
        ("Bedrock key", "ABSK|bedrock-api-key-", rf"{_B}{{100,}}={{0,2}}", "ABSK{128}"),
        ("Logfire token", "pylf_v1_|pylf_v2_", rf"[a-z]+_{_W}{{40,}}", "pylf_v1_us_{44}"),
        ("sk_ key", "sk_", rf"{_A}{{32,}}(?!\w)", "sk_{48x}"),
        # Clouds and hosts
        ("AWS access key", "AKIA|ASIA", rf"[A-Z0-9]{{16}}(?!{_A})", "AKIA{16U}"),
        ("Google API key", "AIza", rf"{_W}{{35}}(?![\w+-])", "AIza{35}"),
        ("Google access token", "ya29.", rf"(?:[a-z]\.)?{_W}{{30,}}(?:\.{_W}{{8,}})*", "ya29.a0{120}"),
        ("Google refresh token", "1//0", rf"{_W}{{40,}}", "1//0{100}"),
        ("Google client secret", "GOCSPX-", rf"{_W}{{28}}", "GOCSPX-{28}"),
        ("Alibaba access key", "LTAI", rf"{_A}{{16,20}}(?![\w+/])", "LTAI{20}"),
        ("DigitalOcean token", "dop_v1_|doo_v1_|dor_v1_", rf"{_X}{{64}}", "dop_v1_{64x}"),
        ("Databricks token", "dapi", rf"{_X}{{32}}(?:-\d)?", "dapi{32x}"),
        ("Heroku key", "HRKU-", rf"{_W}{{36,}}", "HRKU-{60}"),
        ("Fly.io token", "fo1_|fm2_", r"[\w+/=-]{43,}", "fo1_{43}"),
        ("Netlify token", "nfp_", rf"{_A}{{36,}}", "nfp_{36}"),
        ("Render key", "rnd_", rf"{_A}{{28,}}", "rnd_{28}"),
        ("Supabase key", "sbp_|sb_secret_", rf"{_W}{{30,}}", "sbp_{40x}"),
        ("PlanetScale secret", "pscale_tkn_|pscale_pw_|pscale_oauth_", rf"{_W}{{32,}}", "pscale_pw_{43}"),
        ("Neon password", "npg_", rf"{_A}{{12}}(?!\w)", "npg_{12}"),
        ("Aiven password", "AVNS_", rf"{_W}{{19}}(?!{_W})", "AVNS_{19}"),
        ("Prefect key", "pnu_|pnb_", rf"{_A}{{36}}(?!\w)", "pnu_{36}"),
        ("Tailscale key", "tskey-", rf"{_W}{{30,}}", "tskey-auth-{12}-{32}"),
        ("Pulumi token", "pul-", rf"{_X}{{40}}", "pul-{40x}"),
        ("Vault token", "hvs.|hvb.|hvr.", rf"{_W}{{24,}}", "hvs.{90}"),
        ("Doppler token", "dp.pt.|dp.st.|dp.sa.|dp.ct.", rf"(?:{_W}+\.)?{_A}{{40,}}", "dp.st.dev.{43}"),
        ("1Password token", "ops_eyJ", r"[\w+/=-]{100,}", "ops_eyJ{250}"),
        ("age key", "AGE-SECRET-KEY-1", "[A-Z0-9]{58}", "AGE-SECRET-KEY-1{58U}"),
        # Code and packages
        ("GitHub token", "ghp_|gho_|ghs_|ghu_|ghr_", rf"{_A}{{36,}}", "ghp_{36}"),
        ("GitHub token", "github_pat_", r"\w{50,}", "github_pat_{22}_{59}"),
        ("GitLab token", "glpat-|gldt-|glrt-|glptt-|gloas-|glcbt-", rf"{_W}{{20,}}(?:\.\w\w\.\w{{9}})?", "glpat-{20}"),
        ("Atlassian token", "ATATT3|ATCTT3|ATBB", r"[\w=-]{28,}", "ATATT3{180}"),
        ("npm token", "npm_", rf"{_A}{{36,}}", "npm_{36}"),
        ("PyPI token", "pypi-Ag", rf"{_W}{{50,}}", "pypi-AgEIcHlwaS5vcmc{80}"),
        ("RubyGems key", "rubygems_", rf"{_X}{{48}}", "rubygems_{48x}"),
        ("NuGet key", "oy2", r"[a-z0-9]{43}(?![\w+/])", "oy2{43x}"),
        ("Sourcegraph token", "sgp_", rf"(?:{_X}{{16}}_|local_)?{_X}{{40}}", "sgp_{16x}_{40x}"),
        ("Docker token", "dckr_pat_|dckr_oat_", rf"{_W}{{27,}}", "dckr_pat_{27}"),
        ("Artifactory key", "AKCp", rf"{_A}{{69}}(?![\w+/])", "AKCp{69}"),
        ("CircleCI token", "CCIPAT_|CCIPRJ_", r"\w{50,}", "CCIPAT_{22}_{40x}"),
        ("Buildkite token", "bkua_", rf"{_X}{{40}}", "bkua_{40x}"),
        ("SonarQube token", "squ_|sqp_|sqa_", rf"{_X}{{40}}", "squ_{40x}"),
        ("Postman key", "PMAK-", rf"{_X}{{24}}-{_X}{{34}}", "PMAK-{24x}-{34x}"),
        # Payments, mail and chat
        ("Stripe key", "sk_live_|rk_live_|sk_test_|rk_test_|sk_prod_", rf"{_A}{{20,}}", "sk_live_{24}"),
        ("webhook secret", "whsec_", rf"{_B}{{24,}}={{0,2}}", "whsec_{32}"),
        ("Square secret", "sq0atp-|sq0csp-", rf"{_W}{{22,}}", "sq0csp-{43}"),
        ("Braintree token", "access_token$", rf"[a-z]+\$\w{{16}}\$({_X}{{32}})", "access_token$sandbox${16x}${32x}"),
        ("Shopify token", "shpat_|shpss_|shpca_|shppa_", "[0-9a-fA-F]{32}", "shpat_{32x}"),
        ("Slack token", "xox", r"(?:e\.xox)?[abeprs]-\d+-[\w-]{20,}", "xoxb-{12d}-{13d}-{24}"),
        ("Slack token", "xapp-", r"\d-[\w-]{30,}", "xapp-1-A{10U}-{13d}-{64x}"),
        ("SendGrid key", "SG.", rf"{_W}{{20,24}}\.{_W}{{39,50}}", "SG.{22}.{43}"),
        ("Mailgun key", "key-", rf"{_X}{{32}}(?!{_W})", "key-{32x}"),
        ("Resend key", "re_", rf"{_A}{{8}}_{_A}{{24}}(?!\w)", "re_{8}_{24}"),
        ("X token", _X_STARTS, rf"[\w%]{{20,60}}%3D{_A}{{40,}}", "A" * 21 + "B{30}%3D{50}"),
        ("Brevo key", "xkeysib-|xsmtpsib-", rf"{_X}{{64}}-{_A}{{16}}", "xkeysib-{64x}-{16}"),
        ("Facebook token", "EAA", rf"(?={_A}*ZA|{_A}*ZB|{_A}*ZC){_A}{{90,400}}(?![\w+/=])", "EAA{60}ZB{90}"),
        # Work and monitoring
        ("Notion token", "ntn_|secret_", rf"(?={_A}*[A-Z]){_A}{{43,50}}(?!\w)", "ntn_{11d}{35}"),
        ("Linear key", "lin_api_|lin_oauth_", rf"{_A}{{40,}}", "lin_api_{40}"),
        ("Figma token", "figd_", rf"{_W}{{38,}}", "figd_{40}"),
        ("HubSpot token", "pat-na1-|pat-na2-|pat-eu1-", "[0-9a-f-]{36}", "pat-na1-{8x}-{4x}-{4x}-{4x}-{12x}"),
        ("Contentful token", "CFPAT-", rf"{_W}{{43,}}", "CFPAT-{43}"),
        ("Typeform token", "tfp_", r"\w{50,}", "tfp_{44}_{14}"),
        ("Dropbox token", "sl.", rf"(?:u\.)?{_W}{{130,}}", "sl.{140}"),
        ("Mapbox token", "sk.eyJ", rf"{_W}{{20,}}\.{_W}{{20,}}", "sk.eyJ{60}.{22}"),
        ("Sentry token", "sntrys_|sntryu_", r"[\w+/=]{60,}", "sntryu_{64x}"),
        ("Grafana token", "glsa_|glc_", r"[\w+/=]{32,}", "glsa_{32}_{8x}"),
        ("New Relic key", "NRAK-|NRII-", rf"{_W}{{27,}}", "NRAK-{27U}"),
        ("Dynatrace token", "dt0c01.", r"[A-Z0-9]{24}\.[A-Z0-9]{64}", "dt0c01.{24U}.{64U}"),
        ("PostHog key", "phx_", rf"{_A}{{40,}}", "phx_{47}"),
        # In a URL's path
        (
            "Slack webhook",
            "hooks.slack.com",
            rf"(?:\\?/\w+){{3,4}}\\?/({_A}{{24,}})",
            "hooks.slack.com/services/T1/B2/{24}",
        ),
        (
            "Slack webhook",  # as a client that has the host elsewhere writes it
            "/services/T",
            rf"[A-Z0-9]{{8,}}/B[A-Z0-9]{{8,}}/({_A}{{24,}})",
            "/services/T{10U}/B{10U}/{24}",
        ),
        ("IFTTT key", "/with/key/", rf"({_W}{{20,}})", "maker.ifttt.com/trigger/a/with/key/{22}"),
        ("Discord webhook", "api/webhooks/", rf"\d{{17,}}/({_W}{{60,}})", "discord.com/api/webhooks/{18d}/{68}"),
        ("Teams webhook", "IncomingWebhook/", rf"({_X}{{32}})", "a.webhook.office.com/IncomingWebhook/{32x}"),
        (
            "Zapier webhook",
            "hooks.zapier.com/hooks/catch/",
            rf"\d+/({_A}{{6,}})",
            "hooks.zapier.com/hooks/catch/1/{12}",
        ),
        (
            "webhook",
            "/hooks/|/webhook/",
            rf"((?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z]){_A}{{20,}}+)(?!{_W})",
            "a.example/hooks/{32}",
        ),
        ("Infura key", "infura.io/v3/|infura.io/ws/v3/", rf"({_X}{{32}})", "mainnet.infura.io/v3/{32x}"),
        ("Alchemy key", "alchemy.com/v2/|alchemyapi.io/v2/", rf"({_W}{{20,}})", "eth.g.alchemy.com/v2/{32}"),
        # Standards
        ("JWT", "eyJ", rf"{_W}{{10,}}+\.ey[AJ]{_W}{{10,}}+\.({_W}{{40,}})", "eyJ{20}.eyJ{40}.{43}"),
        (
            "private key",
            "-----BEGIN ",
            rf"[A-Z ]*PRIVATE KEY(?: BLOCK)?-----{_PEM}",
            "-----BEGIN PRIVATE KEY-----\n{64}\n-----END PRIVATE KEY-----",
        ),
        (
            "private key",  # cut short, as by `head`, or written as one string literal for each line
            "-----BEGIN ",
            rf"[A-Z ]*PRIVATE KEY-----(?!{_PEM}){_GAP}*+({_B}{{40,}}+(?:{_GAP}++{_B}{{40,}}+)*)",
            "-----BEGIN RSA PRIVATE KEY-----\n{64}\n{64}",
        ),
        (
            "private key",  # PEM in base64, as in a kubeconfig
            "LS0tLS1CRUdJTiBQUklWQVRF|LS0tLS1CRUdJTiBSU0EgUFJJ|LS0tLS1CRUdJTiBFQyBQUklW|LS0tLS1CRUdJTiBPUEVOU1NI",
            rf"{_B}{{60,}}={{0,2}}",
            "LS0tLS1CRUdJTiBQUklWQVRF{120}",
        ),
        (
            "private key",
            "Private-Lines: ",
            rf"\d+(?:\s|\\+[rn])+((?:{_B}|[=\s]|\\+[rn]){{40,8000}}?)(?:\s|\\+[rn])+Private-MAC",
            "Private-Lines: 1\n{48}\nPrivate-MAC",
        ),
    )
)


class InfixFormat(NamedTuple):
    """A credential whose telling part is in its middle. `pattern` is searched for around each `mark`."""

    name: str
    mark: str
    pattern: str
    example: str


INFIX_FORMATS = tuple(
    InfixFormat(*row)
    for row in (
        ("Telegram token", ":AA", rf"(?<!\d)\d{{8,12}}:AA{_W}{{32,34}}(?!{_W})", "{10d}:AA{33}"),
        ("Entra client secret", "Q~", r"(?<![\w~.])[\w~.-]{3}\dQ~[\w~.-]{31,34}(?![\w~])", "{3}8Q~{34}"),
        ("Azure key", "JQQJ9", rf"(?<!{_A}){_A}{{52}}JQQJ9{_A}{{27}}(?:{_A}{{2}}==|{_A}{{4}})?", "{52}JQQJ99{26}"),
        ("Azure storage key", "+ASt", rf"{_B}{{76}}\+ASt{_B}{{6}}==", "{76}+ASt{6}=="),
        ("Terraform token", ".atlasv1.", rf"{_A}{{14}}\.atlasv1\.{_W}{{60,}}", "{14}.atlasv1.{67}"),
        ("Salesforce session", "!AQ", rf"(?<!{_A})00D{_A}{{12}}!AQ[\w.]{{80,}}", "00D{12}!AQ{90}"),
        ("Discord token", ".G", rf"(?<!{_W})[MNO]{_A}{{23,27}}\.G{_W}{{5}}\.{_W}{{38}}", "M{25}.G{5}.{38}"),
        ("Mailchimp key", "-us", rf"(?<!{_W}){_X}{{32}}-us\d\d?(?!{_W})", "{32x}-us14"),
    )
)


@functools.cache
def compiled(pattern: str) -> re.Pattern[bytes]:
    """Return a row's pattern, compiled when data first calls for it."""
    return re.compile(pattern.encode())
