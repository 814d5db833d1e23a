CREATE TABLE public.api_keys (
    digest text NOT NULL,
    name text NOT NULL,
    scopes json NOT NULL,
    created_at timestamp with time zone NOT NULL,
    revoked_at timestamp with time zone
);
CREATE TABLE public.changes (
    seq bigint NOT NULL,
    picture bigint NOT NULL,
    revision integer NOT NULL,
    outcome text NOT NULL,
    reasons json NOT NULL,
    person text,
    created_at timestamp with time zone NOT NULL
);
CREATE SEQUENCE public.changes_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.changes_seq_seq OWNED BY public.changes.seq;
CREATE TABLE public.deliveries (
    change bigint NOT NULL,
    status text NOT NULL,
    attempts integer NOT NULL,
    result text,
    tried_at timestamp with time zone,
    due_at timestamp with time zone,
    queued_at timestamp with time zone NOT NULL,
    CONSTRAINT due_while_pending CHECK (((status = 'pending'::text) = (due_at IS NOT NULL))),
    CONSTRAINT known_delivery_status CHECK ((status = ANY (ARRAY['pending'::text, 'delivered'::text, 'failed'::text])))
);
CREATE TABLE public.delivery_cursor (
    one integer NOT NULL,
    change bigint NOT NULL
);
CREATE TABLE public.editions (
    subject text NOT NULL,
    number bigint NOT NULL
);
CREATE TABLE public.figleaf_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.installation (
    one integer NOT NULL,
    mark text NOT NULL
);
CREATE TABLE public.list_entries (
    seq bigint NOT NULL,
    list text NOT NULL,
    kind text NOT NULL,
    hash bytea NOT NULL,
    source text NOT NULL,
    note text,
    person text,
    added_at timestamp with time zone NOT NULL,
    CONSTRAINT known_kind CHECK (((kind = 'sha256'::text) OR ((kind = 'pdq'::text) AND (list = 'block'::text)))),
    CONSTRAINT known_list CHECK ((list = ANY (ARRAY['block'::text, 'allow'::text])))
);
CREATE SEQUENCE public.list_entries_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.list_entries_seq_seq OWNED BY public.list_entries.seq;
CREATE TABLE public.models (
    id text NOT NULL,
    kind text NOT NULL,
    name text NOT NULL,
    manifest json NOT NULL,
    files json NOT NULL,
    active boolean NOT NULL,
    added_at timestamp with time zone NOT NULL
);
CREATE TABLE public.pictures (
    seq bigint NOT NULL,
    id text NOT NULL,
    external_id text,
    idempotency_key text,
    request_hash text,
    url text,
    sha256 text,
    policy text NOT NULL,
    lane integer NOT NULL,
    status text NOT NULL,
    attempts integer NOT NULL,
    faults integer NOT NULL,
    lease text,
    due_at timestamp with time zone,
    retry_until timestamp with time zone,
    outcome text,
    revision integer NOT NULL,
    reasons json,
    findings json,
    policy_id text,
    analyser text,
    pdq bytea,
    held boolean NOT NULL,
    created_at timestamp with time zone NOT NULL,
    updated_at timestamp with time zone NOT NULL,
    CONSTRAINT due_until_done CHECK (((status = 'done'::text) = (due_at IS NULL))),
    CONSTRAINT known_lane CHECK ((lane = ANY (ARRAY[0, 1]))),
    CONSTRAINT known_outcome CHECK ((outcome = ANY (ARRAY['allow'::text, 'review'::text, 'block'::text, 'error'::text]))),
    CONSTRAINT known_status CHECK ((status = ANY (ARRAY['queued'::text, 'running'::text, 'done'::text]))),
    CONSTRAINT lease_when_running CHECK (((status = 'running'::text) = (lease IS NOT NULL))),
    CONSTRAINT outcome_when_done CHECK (((status = 'done'::text) = (outcome IS NOT NULL)))
);
CREATE SEQUENCE public.pictures_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.pictures_seq_seq OWNED BY public.pictures.seq;
CREATE TABLE public.policies (
    name text NOT NULL,
    version integer NOT NULL,
    definition json NOT NULL,
    removed boolean NOT NULL,
    applied_at timestamp with time zone NOT NULL
);
CREATE TABLE public.previews (
    picture bigint NOT NULL,
    settled_at timestamp with time zone,
    content bytea NOT NULL
);
CREATE TABLE public.review_queue (
    picture bigint NOT NULL,
    reason text NOT NULL,
    policy text NOT NULL,
    safety double precision NOT NULL,
    withheld boolean NOT NULL,
    session text,
    claimed_until timestamp with time zone
);
CREATE TABLE public.review_steps (
    seq bigint NOT NULL,
    picture bigint NOT NULL,
    person text NOT NULL,
    kind text NOT NULL,
    revision integer NOT NULL,
    was_listed boolean NOT NULL,
    created_at timestamp with time zone NOT NULL
);
CREATE SEQUENCE public.review_steps_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.review_steps_seq_seq OWNED BY public.review_steps.seq;
CREATE TABLE public.sessions (
    digest text NOT NULL,
    key_digest text NOT NULL,
    expires_at timestamp with time zone NOT NULL
);
CREATE TABLE public.skin_maps (
    picture bigint NOT NULL,
    settled_at timestamp with time zone,
    content bytea NOT NULL
);
CREATE TABLE public.tallies (
    seq bigint NOT NULL,
    counts json NOT NULL
);
CREATE SEQUENCE public.tallies_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.tallies_seq_seq OWNED BY public.tallies.seq;
CREATE VIEW public.verdicts AS
 SELECT pictures.id,
    pictures.external_id,
    pictures.sha256,
    pictures.status,
    pictures.outcome,
    pictures.revision,
    (((pictures.findings -> 'scores'::text) ->> 'bare_skin'::text))::double precision AS bare_skin,
    (((pictures.findings -> 'scores'::text) ->> 'sexual'::text))::double precision AS sexual,
    (((pictures.findings -> 'scores'::text) ->> 'gore'::text))::double precision AS gore,
    ((pictures.findings -> 'scores'::text))::jsonb AS scores,
    pictures.created_at,
    pictures.updated_at
   FROM public.pictures;
CREATE TABLE public.workers (
    name text NOT NULL,
    problem text,
    seen_at timestamp with time zone NOT NULL
);
ALTER TABLE ONLY public.changes ALTER COLUMN seq SET DEFAULT nextval('public.changes_seq_seq'::regclass);
ALTER TABLE ONLY public.list_entries ALTER COLUMN seq SET DEFAULT nextval('public.list_entries_seq_seq'::regclass);
ALTER TABLE ONLY public.pictures ALTER COLUMN seq SET DEFAULT nextval('public.pictures_seq_seq'::regclass);
ALTER TABLE ONLY public.review_steps ALTER COLUMN seq SET DEFAULT nextval('public.review_steps_seq_seq'::regclass);
ALTER TABLE ONLY public.tallies ALTER COLUMN seq SET DEFAULT nextval('public.tallies_seq_seq'::regclass);
INSERT INTO public.api_keys VALUES ('ac86fa56a8157f5097e2d74103cd4f28d1f800e486717ab4dfd6e3ac03350a89', 'ada', '["admin"]', '2027-01-04 11:05:14.317946+00', NULL);
INSERT INTO public.changes VALUES (1, 1, 1, 'allow', '[]', NULL, '2027-01-04 11:05:22.458018+00');
INSERT INTO public.changes VALUES (2, 2, 1, 'review', '[{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]', NULL, '2027-01-04 11:05:22.562121+00');
INSERT INTO public.changes VALUES (3, 3, 1, 'error', '[{"code":"unsupported_format","detail":"The file is an HTML page. Figleaf reads JPEG, PNG, WebP, GIF, AVIF, HEIC, JPEG XL, BMP and TIFF."}]', NULL, '2027-01-04 11:05:22.636291+00');
INSERT INTO public.changes VALUES (4, 4, 1, 'review', '[{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]', NULL, '2027-01-04 11:05:22.718053+00');
INSERT INTO public.changes VALUES (5, 4, 2, 'block', '[{"code":"moderator_blocked","detail":"a moderator blocked it, and put it on the block list"},{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]', 'ada', '2027-01-04 11:05:22.783177+00');
INSERT INTO public.editions VALUES ('policies', 1);
INSERT INTO public.editions VALUES ('lists', 1);
INSERT INTO public.figleaf_version VALUES ('0001');
INSERT INTO public.installation VALUES (1, '3f9a98');
INSERT INTO public.list_entries VALUES (1, 'block', 'sha256', '\x2edfd8b156eb88d76fad19f8a6c3726cbb9fdcb2205ced7cb1de478187ee8c5d', '01a2e06013e23f9a9884f3ba0ad07346', NULL, 'ada', '2027-01-04 11:05:22.763225+00');
INSERT INTO public.list_entries VALUES (2, 'block', 'pdq', '\x4bc750d52bca02d32b0a22c2fd4fbfc3540f7543002e100aaffd32cffff432cc', '01a2e06013e23f9a9884f3ba0ad07346', NULL, 'ada', '2027-01-04 11:05:22.763225+00');
INSERT INTO public.pictures VALUES (1, '01a2e06012723f9a983869e5ff3283ad', 'allowed', NULL, 'c82245c594ef62d1d2f46c1ea0997f0e54a0997aaeef0e7234b1b80d0f96ab0e', NULL, 'f2e0e2353bf3ea3c0ff7ce24afa02fb62b341ed4daf8aff39c0dc984495639a3', 'avatars', 0, 'done', 1, 0, NULL, NULL, NULL, 'allow', 1, '[]', '{"image":{"format":"PNG","width":32,"height":24},"models":["skin@a3c590c7fba3","bare_skin@961f1f53d791"],"thresholds":{"bare_skin":{"review":0.424,"strict":0.138,"block":null}},"scores":{"bare_skin":0.0014795660972595215},"views":{"bare_skin":"whole"},"view":"whole","features":{"skin_mean":0.0007965686274509805,"global_ellipse_skin":0.0,"regions":0.0,"local_ellipse_offset":0.0,"local_ellipse_angle":0.0,"local_ellipse_roundness":0.0,"local_ellipse_area":0.0,"local_ellipse_skin":0.0,"outside_local_ellipse_skin":0.0007965686274509805},"ellipses":{},"abstention":null,"gaps":[],"network_skipped":false}', 'avatars@1', '781784644032d4eb', '\x', false, '2027-01-04 11:05:22.318013+00', '2027-01-04 11:05:22.433762+00');
INSERT INTO public.pictures VALUES (2, '01a2e060133d3f9a98087028cd645ffd', 'waiting', NULL, '0e4b05be701af4b255beeae42cef631f667fd66de0094afacb72b098fe0cc588', NULL, '17bd369aef58bf2ddf5ec0f26b873d394fc87b76506e9aef8388d87106f3956a', 'default', 0, 'done', 1, 0, NULL, NULL, NULL, 'review', 1, '[{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]', '{"image":{"format":"PNG","width":32,"height":24},"models":["skin@a3c590c7fba3","bare_skin@961f1f53d791"],"thresholds":{"bare_skin":{"review":0.424,"strict":0.138,"block":null}},"scores":{},"views":{},"view":"whole","features":{"skin_mean":0.06593137254901961,"global_ellipse_skin":0.0,"regions":0.0,"local_ellipse_offset":0.0,"local_ellipse_angle":0.0,"local_ellipse_roundness":0.0,"local_ellipse_area":0.0,"local_ellipse_skin":0.0,"outside_local_ellipse_skin":0.06593137254901961},"ellipses":{},"abstention":{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."},"gaps":[],"network_skipped":false}', 'default@1', '781784644032d4eb', '\x77686f6c6500034252c02bcf43cfab0a0bc2fd0fab42d50ff74f002a000abbfdc2affff4d34c561707957e9a168afa1f5e97a81aee17805aa21a557b155feea886faaaa18618030a2d3f2bcfbc20ab0af43dfd0f40bcd50f00b0002abff5bbfd2c50fff40c32561f786a7e9ae975fa1fa168a81a01e8805a55e5557beaa0eea87905aaa159670bcf52c72b4a42cb2f0a02c2fd4fbfcb740ef54b002e000a3afd32cfbff432cc0bcfad282b4abc302f0af53dfd4f4030740e00b4002eeff53afdcd10bff4cd321e9a07827e1e169a7a1f5697a81aea9a215a201e557b455fefa8679aeaa166981e9af87d7e1ee8657a1fa068a81a1565215a55e1557bbaa0efa89845eaa19867', false, '2027-01-04 11:05:22.4987+00', '2027-01-04 11:05:22.546461+00');
INSERT INTO public.pictures VALUES (3, '01a2e06013983f9a983bbb541bdb2f78', 'damaged', NULL, 'd532ac5ae6fa111fc33593956c54e390c887a715cdba988bc55c490fd85be266', NULL, 'b633a587c652d02386c4f16f8c6f6aab7352d97f16367c3c40576214372dd628', 'default', 0, 'done', 1, 0, NULL, NULL, NULL, 'error', 1, '[{"code":"unsupported_format","detail":"The file is an HTML page. Figleaf reads JPEG, PNG, WebP, GIF, AVIF, HEIC, JPEG XL, BMP and TIFF."}]', NULL, NULL, NULL, NULL, false, '2027-01-04 11:05:22.595724+00', '2027-01-04 11:05:22.629932+00');
INSERT INTO public.pictures VALUES (4, '01a2e06013e23f9a9884f3ba0ad07346', 'blocked', NULL, 'a7c4f7d8a729b05f792ba78a2ba2f605f233f898a2541301a90b7f25161a4b7d', NULL, '2edfd8b156eb88d76fad19f8a6c3726cbb9fdcb2205ced7cb1de478187ee8c5d', 'default', 0, 'done', 1, 0, NULL, NULL, NULL, 'block', 2, '[{"code":"moderator_blocked","detail":"a moderator blocked it, and put it on the block list"},{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]', '{"image":{"format":"PNG","width":24,"height":40},"models":["skin@a3c590c7fba3","bare_skin@961f1f53d791"],"thresholds":{"bare_skin":{"review":0.424,"strict":0.138,"block":null}},"scores":{},"views":{},"view":"whole","features":{"skin_mean":0.06495915032679739,"global_ellipse_skin":0.0,"regions":0.0,"local_ellipse_offset":0.0,"local_ellipse_angle":0.0,"local_ellipse_roundness":0.0,"local_ellipse_area":0.0,"local_ellipse_skin":0.0,"outside_local_ellipse_skin":0.06495915032679739},"ellipses":{},"abstention":{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."},"gaps":[],"network_skipped":false}', 'default@1', '781784644032d4eb', '\x77686f6c65004bc750d52bca02d32b0a22c2fd4fbfc3540f7543002e100aaffd32cffff432cc1e9205827e9e67827a1f7797a81aea96015aa01e557b455ffaa8679aaaa1679843c72f282bcacd282b0ad53dfd4f4038540f0ab4002eeff5affdc510fff4c0321e927a7d7e9e987d7a1f8868a81a1569015a5fe1557bbaa0faa89845aaa19867030ac2c22f4f43d7ab0a03cabd0fab4af50ff74f002a500a2abdc2afbff4d3cc034a3d3d3f4fac28ab0af435bd0f54b5f50f00b0002aaff52afd2d50fff40c32161f97976a1a06827a5a569ee85afe1ea05aa21a557b055f7fa886faaaa18698161f68686a1af97dfe5fa160e85a01e0a05a55e5557bfaa07fa87805aaa15967', false, '2027-01-04 11:05:22.666218+00', '2027-01-04 11:05:22.777561+00');
INSERT INTO public.policies VALUES ('avatars', 1, '{"strict":true,"scores":{},"skip_network_below":null}', false, '2027-01-04 11:05:15.563043+00');
INSERT INTO public.previews VALUES (2, NULL, '\xffd8ffe000104a46494600010100000100010000ffdb00430006040506050406060506070706080a100a0a09090a140e0f0c1017141818171416161a1d251f1a1b231c1616202c20232627292a29191f2d302d283025282928ffdb0043010707070a080a130a0a13281a161a2828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828ffc00011080018002003012200021101031101ffc4001f0000010501010101010100000000000000000102030405060708090a0bffc400b5100002010303020403050504040000017d01020300041105122131410613516107227114328191a1082342b1c11552d1f02433627282090a161718191a25262728292a3435363738393a434445464748494a535455565758595a636465666768696a737475767778797a838485868788898a92939495969798999aa2a3a4a5a6a7a8a9aab2b3b4b5b6b7b8b9bac2c3c4c5c6c7c8c9cad2d3d4d5d6d7d8d9dae1e2e3e4e5e6e7e8e9eaf1f2f3f4f5f6f7f8f9faffc4001f0100030101010101010101010000000000000102030405060708090a0bffc400b51100020102040403040705040400010277000102031104052131061241510761711322328108144291a1b1c109233352f0156272d10a162434e125f11718191a262728292a35363738393a434445464748494a535455565758595a636465666768696a737475767778797a82838485868788898a92939495969798999aa2a3a4a5a6a7a8a9aab2b3b4b5b6b7b8b9bac2c3c4c5c6c7c8c9cad2d3d4d5d6d7d8d9dae2e3e4e5e6e7e8e9eaf2f3f4f5f6f7f8f9faffda000c03010002110311003f00c0f863f0bbfb6ad9355f1109a1b07c35bdba9dad38c83b98f5084703182739040c13edda3689a66890795a4d85b5a295556314603385181b9bab1e4f2493c9f5a9f4a8ad20d2ece2d34a1b148516028fbd4c61405c364e4631ce79ab54015751d3acb538161d4acedaee156de127896450d8233820f3827f3af1ef887f092186ca4d43c251cdbe3f9a4b12c5f7280398c9f989e09da49ce78c6003ed7450078c7c2af89d69169f068be24952dcc0ab15add15c23270a11f1f74818f98f181ce08cb7b24134771047341224b0c8a1d1d1832b29190411d411451400faf2ff00887f14ec34bb292d3c37730deea6ff002f9d1fcf1400807767eeb9e7803201ce7a60945007ffd9');
INSERT INTO public.previews VALUES (4, '2027-01-04 11:10:22.770492+00', '\xffd8ffe000104a46494600010100000100010000ffdb00430006040506050406060506070706080a100a0a09090a140e0f0c1017141818171416161a1d251f1a1b231c1616202c20232627292a29191f2d302d283025282928ffdb0043010707070a080a130a0a13281a161a2828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828ffc00011080028001803012200021101031101ffc4001f0000010501010101010100000000000000000102030405060708090a0bffc400b5100002010303020403050504040000017d01020300041105122131410613516107227114328191a1082342b1c11552d1f02433627282090a161718191a25262728292a3435363738393a434445464748494a535455565758595a636465666768696a737475767778797a838485868788898a92939495969798999aa2a3a4a5a6a7a8a9aab2b3b4b5b6b7b8b9bac2c3c4c5c6c7c8c9cad2d3d4d5d6d7d8d9dae1e2e3e4e5e6e7e8e9eaf1f2f3f4f5f6f7f8f9faffc4001f0100030101010101010101010000000000000102030405060708090a0bffc400b51100020102040403040705040400010277000102031104052131061241510761711322328108144291a1b1c109233352f0156272d10a162434e125f11718191a262728292a35363738393a434445464748494a535455565758595a636465666768696a737475767778797a82838485868788898a92939495969798999aa2a3a4a5a6a7a8a9aab2b3b4b5b6b7b8b9bac2c3c4c5c6c7c8c9cad2d3d4d5d6d7d8d9dae2e3e4e5e6e7e8e9eaf2f3f4f5f6f7f8f9faffda000c03010002110311003f00e33e13f807fe12ab96bfd44edd1eda4d8eaad869dc007671ca8c1193d79c0e7257e89874eb2834f3610d9db47625590dba44a232ad9dc36e3183939f5c9ac8f87ba67f64782746b32b323adbac9224c30c8eff003b291818c33118ea315d0d007827c61f8791e9092ebda22a47a7961f69b6180216620064ff00649206dec4f1c70a57b8eab651ea7a5de584eceb0dd42f039420305652a719cf38345005aa2b13c15aaff6d784b49d41a6f3e59add7cd936edcca06d7e303f88374e3d38adba0028a82faea1b1b2b8bbba7f2edede369647c13b554649c0e4f03b51401e0ff06bc7f0e8b8d0f5a7d9612c85a0b96638818f556cf0109e723182493c1247bfd1450078dfc68f1fc296d73e1bd1dfcc9dfe4bc9d188118cf31023a93d1bb0195e493b4a28a00fffd9');
INSERT INTO public.review_queue VALUES (2, 'no_colour', 'default', 1, false, NULL, NULL);
INSERT INTO public.review_steps VALUES (1, 4, 'ada', 'block', 2, false, '2027-01-04 11:05:22.768861+00');
INSERT INTO public.skin_maps VALUES (1, '2027-01-04 11:05:22.433762+00', '\x89504e470d0a1a0a0000000d4948445200000020000000180800000000be38a0e80000000f494441542815631805a360146000000318000149053a920000000049454e44ae426082');
INSERT INTO public.skin_maps VALUES (2, NULL, '\x89504e470d0a1a0a0000000d4948445200000020000000180800000000be38a0e8000000914944415428157dc1018183300004c1b3b016d6c259c0bfa642c27f1ba09dc9d683da5626dbda614b9d2a9fac43530f5556daaa4dd52a77b6da542bcfac8d56beb1c6ca7736955f8cfc9672133e44fe65c510fee411e1946784539e119972c39032e58a2932e582532a432e988c95432e186cb4b2cb8a418d5a81ac3828c65d85acd8291827c80250c06c1e50f20638f5050da331ad05b83c090000000049454e44ae426082');
INSERT INTO public.skin_maps VALUES (4, '2027-01-04 11:10:22.774649+00', '\x89504e470d0a1a0a0000000d4948445200000018000000280800000000c1666589000000c0494441542815c5c14961c3400004c1a1d0149ac250107f4cd94b3964fb9daa5c1dd456c0ab76ba5297ca669d9a3a556ed6a1a943e587559baa95dfac36d5ca5fd6c68127355a79b246e5958dca1b8de596845b533932711839b27144b6dcd8224b7e6308535e10f21621ff887c403e60c82bc2922752963c10d9f28d25e5c8c196ca96832d56966c6c8dca928dcd5459b2b0d9d4ca9289ada6b62c9958d4545ba60c2cd6a66a65c8c064b5a94305323058b5a91b64005c9aab8396c3dae1fa0226c73b5f77b02b030000000049454e44ae426082');
INSERT INTO public.tallies VALUES (1, '{"figleaf_verdicts|allow":1,"figleaf_stage_seconds|decode|0.025":1,"figleaf_stage_seconds|decode|sum":10819,"figleaf_stage_seconds|skin_map|0.0005":1,"figleaf_stage_seconds|skin_map|sum":296,"figleaf_stage_seconds|features|0.005":1,"figleaf_stage_seconds|features|sum":4905,"figleaf_stage_seconds|classifiers|0.001":1,"figleaf_stage_seconds|classifiers|sum":571,"figleaf_stage_seconds|pdq|0.0005":1,"figleaf_stage_seconds|pdq|sum":329,"figleaf_score|bare_skin|0.1":1,"figleaf_score|bare_skin|sum":1480,"figleaf_latency_seconds|live|0.25":1,"figleaf_latency_seconds|live|sum":115749}');
INSERT INTO public.tallies VALUES (2, '{"figleaf_verdicts|review":1,"figleaf_stage_seconds|decode|0.002":1,"figleaf_stage_seconds|decode|sum":1195,"figleaf_stage_seconds|skin_map|0.0005":1,"figleaf_stage_seconds|skin_map|sum":237,"figleaf_stage_seconds|features|0.002":1,"figleaf_stage_seconds|features|sum":1750,"figleaf_stage_seconds|classifiers|0.0002":1,"figleaf_stage_seconds|classifiers|sum":3,"figleaf_stage_seconds|pdq|0.0002":1,"figleaf_stage_seconds|pdq|sum":83,"figleaf_latency_seconds|live|0.05":1,"figleaf_latency_seconds|live|sum":47761}');
INSERT INTO public.tallies VALUES (3, '{"figleaf_verdicts|error":1,"figleaf_errors|unsupported_format":1,"figleaf_latency_seconds|live|0.05":1,"figleaf_latency_seconds|live|sum":34208}');
INSERT INTO public.tallies VALUES (4, '{"figleaf_verdicts|review":1,"figleaf_stage_seconds|decode|0.002":1,"figleaf_stage_seconds|decode|sum":1193,"figleaf_stage_seconds|skin_map|0.0005":1,"figleaf_stage_seconds|skin_map|sum":318,"figleaf_stage_seconds|features|0.0005":1,"figleaf_stage_seconds|features|sum":388,"figleaf_stage_seconds|classifiers|0.0002":1,"figleaf_stage_seconds|classifiers|sum":2,"figleaf_stage_seconds|pdq|0.0002":1,"figleaf_stage_seconds|pdq|sum":175,"figleaf_latency_seconds|live|0.05":1,"figleaf_latency_seconds|live|sum":45732}');
SELECT pg_catalog.setval('public.changes_seq_seq', 5, true);
SELECT pg_catalog.setval('public.list_entries_seq_seq', 2, true);
SELECT pg_catalog.setval('public.pictures_seq_seq', 4, true);
SELECT pg_catalog.setval('public.review_steps_seq_seq', 1, true);
SELECT pg_catalog.setval('public.tallies_seq_seq', 4, true);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.changes
    ADD CONSTRAINT changes_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.deliveries
    ADD CONSTRAINT deliveries_pkey PRIMARY KEY (change);
ALTER TABLE ONLY public.delivery_cursor
    ADD CONSTRAINT delivery_cursor_pkey PRIMARY KEY (one);
ALTER TABLE ONLY public.editions
    ADD CONSTRAINT editions_pkey PRIMARY KEY (subject);
ALTER TABLE ONLY public.figleaf_version
    ADD CONSTRAINT figleaf_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.installation
    ADD CONSTRAINT installation_pkey PRIMARY KEY (one);
ALTER TABLE ONLY public.list_entries
    ADD CONSTRAINT list_entries_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.list_entries
    ADD CONSTRAINT list_entries_unique_hash_kind_list_source UNIQUE (hash, kind, list, source);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT models_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.pictures
    ADD CONSTRAINT pictures_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.pictures
    ADD CONSTRAINT pictures_unique_id UNIQUE (id);
ALTER TABLE ONLY public.policies
    ADD CONSTRAINT policies_pkey PRIMARY KEY (name, version);
ALTER TABLE ONLY public.previews
    ADD CONSTRAINT previews_pkey PRIMARY KEY (picture);
ALTER TABLE ONLY public.review_queue
    ADD CONSTRAINT review_queue_pkey PRIMARY KEY (picture);
ALTER TABLE ONLY public.review_steps
    ADD CONSTRAINT review_steps_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.skin_maps
    ADD CONSTRAINT skin_maps_pkey PRIMARY KEY (picture);
ALTER TABLE ONLY public.tallies
    ADD CONSTRAINT tallies_pkey PRIMARY KEY (seq);
ALTER TABLE ONLY public.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (name);
CREATE UNIQUE INDEX api_keys_by_name ON public.api_keys USING btree (name) WHERE (revoked_at IS NULL);
CREATE UNIQUE INDEX changes_by_picture_revision ON public.changes USING btree (picture, revision);
CREATE INDEX deliveries_by_queued_at ON public.deliveries USING btree (queued_at);
CREATE INDEX deliveries_by_status_change ON public.deliveries USING btree (status, change);
CREATE INDEX deliveries_due ON public.deliveries USING btree (due_at, change) WHERE (due_at IS NOT NULL);
CREATE INDEX list_entries_by_source ON public.list_entries USING btree (source);
CREATE INDEX pictures_by_created_at ON public.pictures USING btree (created_at);
CREATE INDEX pictures_by_external_id ON public.pictures USING btree (external_id, seq) WHERE (external_id IS NOT NULL);
CREATE UNIQUE INDEX pictures_by_idempotency_key ON public.pictures USING btree (idempotency_key) WHERE (idempotency_key IS NOT NULL);
CREATE INDEX pictures_by_outcome ON public.pictures USING btree (outcome, seq) WHERE (outcome IS NOT NULL);
CREATE INDEX pictures_by_outcome_and_time ON public.pictures USING btree (outcome, created_at) WHERE (outcome IS NOT NULL);
CREATE INDEX pictures_by_sha256_seq ON public.pictures USING btree (sha256, seq);
CREATE INDEX pictures_by_wait_for_review ON public.pictures USING btree (outcome, updated_at) WHERE (outcome = 'review'::text);
CREATE INDEX pictures_held ON public.pictures USING btree (seq) WHERE held;
CREATE INDEX pictures_running ON public.pictures USING btree (seq) WHERE (status = 'running'::text);
CREATE INDEX pictures_to_fetch ON public.pictures USING btree (lane, seq) WHERE ((status = 'queued'::text) AND (url IS NOT NULL));
CREATE INDEX pictures_to_judge ON public.pictures USING btree (lane, seq) WHERE ((status = 'queued'::text) AND (url IS NULL));
CREATE INDEX pictures_to_retry ON public.pictures USING btree (retry_until) WHERE (retry_until IS NOT NULL);
CREATE INDEX pictures_to_reuse ON public.pictures USING btree (sha256, analyser, seq) WHERE (analyser IS NOT NULL);
CREATE INDEX previews_by_settled_at ON public.previews USING btree (settled_at);
CREATE INDEX review_queue_by_policy_picture ON public.review_queue USING btree (policy, picture);
CREATE INDEX review_queue_by_policy_safety_picture ON public.review_queue USING btree (policy, safety, picture);
CREATE INDEX review_queue_by_reason_picture ON public.review_queue USING btree (reason, picture);
CREATE INDEX review_queue_by_reason_safety_picture ON public.review_queue USING btree (reason, safety, picture);
CREATE INDEX review_queue_by_safety_picture ON public.review_queue USING btree (safety, picture);
CREATE INDEX review_queue_by_session ON public.review_queue USING btree (session) WHERE (session IS NOT NULL);
CREATE INDEX review_steps_by_person_seq ON public.review_steps USING btree (person, seq);
CREATE INDEX review_steps_by_picture_person ON public.review_steps USING btree (picture, person);
CREATE INDEX skin_maps_by_settled_at ON public.skin_maps USING btree (settled_at);
ALTER TABLE ONLY public.changes
    ADD CONSTRAINT changes_picture_fkey FOREIGN KEY (picture) REFERENCES public.pictures(seq) ON DELETE CASCADE;
ALTER TABLE ONLY public.deliveries
    ADD CONSTRAINT deliveries_change_fkey FOREIGN KEY (change) REFERENCES public.changes(seq) ON DELETE CASCADE;
ALTER TABLE ONLY public.previews
    ADD CONSTRAINT previews_picture_fkey FOREIGN KEY (picture) REFERENCES public.pictures(seq) ON DELETE CASCADE;
ALTER TABLE ONLY public.review_queue
    ADD CONSTRAINT review_queue_picture_fkey FOREIGN KEY (picture) REFERENCES public.pictures(seq) ON DELETE CASCADE;
ALTER TABLE ONLY public.review_queue
    ADD CONSTRAINT review_queue_session_fkey FOREIGN KEY (session) REFERENCES public.sessions(digest) ON DELETE SET NULL;
ALTER TABLE ONLY public.review_steps
    ADD CONSTRAINT review_steps_picture_fkey FOREIGN KEY (picture) REFERENCES public.pictures(seq) ON DELETE CASCADE;
ALTER TABLE ONLY public.skin_maps
    ADD CONSTRAINT skin_maps_picture_fkey FOREIGN KEY (picture) REFERENCES public.pictures(seq) ON DELETE CASCADE;
