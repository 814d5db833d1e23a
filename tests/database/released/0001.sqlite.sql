BEGIN TRANSACTION;
CREATE TABLE api_keys (
	digest TEXT NOT NULL, 
	name TEXT NOT NULL, 
	scopes JSON NOT NULL, 
	created_at DATETIME NOT NULL, 
	revoked_at DATETIME, 
	CONSTRAINT api_keys_pkey PRIMARY KEY (digest)
);
INSERT INTO "api_keys" VALUES('ac86fa56a8157f5097e2d74103cd4f28d1f800e486717ab4dfd6e3ac03350a89','ada','["admin"]','2027-01-04 11:04:59.209000',NULL);
CREATE TABLE changes (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	picture INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	outcome TEXT NOT NULL, 
	reasons JSON NOT NULL, 
	person TEXT, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT changes_picture_fkey FOREIGN KEY(picture) REFERENCES pictures (seq) ON DELETE CASCADE
);
INSERT INTO "changes" VALUES(1,1,1,'allow','[]',NULL,'2027-01-04 11:05:05.628000');
INSERT INTO "changes" VALUES(2,2,1,'review','[{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]',NULL,'2027-01-04 11:05:05.722000');
INSERT INTO "changes" VALUES(3,3,1,'error','[{"code":"unsupported_format","detail":"The file is an HTML page. Figleaf reads JPEG, PNG, WebP, GIF, AVIF, HEIC, JPEG XL, BMP and TIFF."}]',NULL,'2027-01-04 11:05:05.771000');
INSERT INTO "changes" VALUES(4,4,1,'review','[{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]',NULL,'2027-01-04 11:05:05.842000');
INSERT INTO "changes" VALUES(5,4,2,'block','[{"code":"moderator_blocked","detail":"a moderator blocked it, and put it on the block list"},{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]','ada','2027-01-04 11:05:05.906000');
CREATE TABLE deliveries (
	change INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	attempts INTEGER NOT NULL, 
	result TEXT, 
	tried_at DATETIME, 
	due_at DATETIME, 
	queued_at DATETIME NOT NULL, 
	CONSTRAINT deliveries_pkey PRIMARY KEY (change), 
	CONSTRAINT due_while_pending CHECK ((status = 'pending') = (due_at IS NOT NULL)), 
	CONSTRAINT known_delivery_status CHECK (status IN ('pending', 'delivered', 'failed')), 
	CONSTRAINT deliveries_change_fkey FOREIGN KEY(change) REFERENCES changes (seq) ON DELETE CASCADE
);
CREATE TABLE delivery_cursor (
	one INTEGER NOT NULL, 
	change INTEGER NOT NULL, 
	CONSTRAINT delivery_cursor_pkey PRIMARY KEY (one)
);
CREATE TABLE editions (
	subject TEXT NOT NULL, 
	number BIGINT NOT NULL, 
	CONSTRAINT editions_pkey PRIMARY KEY (subject)
);
INSERT INTO "editions" VALUES('policies',1);
INSERT INTO "editions" VALUES('lists',1);
CREATE TABLE figleaf_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT figleaf_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "figleaf_version" VALUES('0001');
CREATE TABLE installation (
	one INTEGER NOT NULL, 
	mark TEXT NOT NULL, 
	CONSTRAINT installation_pkey PRIMARY KEY (one)
);
INSERT INTO "installation" VALUES(1,'4b83d1');
CREATE TABLE list_entries (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	list TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	hash BLOB NOT NULL, 
	source TEXT NOT NULL, 
	note TEXT, 
	person TEXT, 
	added_at DATETIME NOT NULL, 
	CONSTRAINT known_kind CHECK (kind = 'sha256' OR (kind = 'pdq' AND list = 'block')), 
	CONSTRAINT known_list CHECK (list IN ('block', 'allow')), 
	CONSTRAINT list_entries_unique_hash_kind_list_source UNIQUE (hash, kind, list, source)
);
INSERT INTO "list_entries" VALUES(1,'block','sha256',X'2EDFD8B156EB88D76FAD19F8A6C3726CBB9FDCB2205CED7CB1DE478187EE8C5D','01a2e05fd2034b83d11a9a5b8b24e8b5',NULL,'ada','2027-01-04 11:05:05.881000');
INSERT INTO "list_entries" VALUES(2,'block','pdq',X'4BC750D52BCA02D32B0A22C2FD4FBFC3540F7543002E100AAFFD32CFFFF432CC','01a2e05fd2034b83d11a9a5b8b24e8b5',NULL,'ada','2027-01-04 11:05:05.881000');
CREATE TABLE models (
	id TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	name TEXT NOT NULL, 
	manifest JSON NOT NULL, 
	files JSON NOT NULL, 
	active BOOLEAN NOT NULL, 
	added_at DATETIME NOT NULL, 
	CONSTRAINT models_pkey PRIMARY KEY (id)
);
CREATE TABLE pictures (
	seq INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	id TEXT NOT NULL, 
	external_id TEXT, 
	idempotency_key TEXT, 
	request_hash TEXT, 
	url TEXT, 
	sha256 TEXT, 
	policy TEXT NOT NULL, 
	lane INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	attempts INTEGER NOT NULL, 
	faults INTEGER NOT NULL, 
	lease TEXT, 
	due_at DATETIME, 
	retry_until DATETIME, 
	outcome TEXT, 
	revision INTEGER NOT NULL, 
	reasons JSON, 
	findings JSON, 
	policy_id TEXT, 
	analyser TEXT, 
	pdq BLOB, 
	held BOOLEAN NOT NULL, 
	created_at DATETIME NOT NULL, 
	updated_at DATETIME NOT NULL, 
	CONSTRAINT due_until_done CHECK ((status = 'done') = (due_at IS NULL)), 
	CONSTRAINT known_lane CHECK (lane IN (0, 1)), 
	CONSTRAINT known_outcome CHECK (outcome IN ('allow', 'review', 'block', 'error')), 
	CONSTRAINT known_status CHECK (status IN ('queued', 'running', 'done')), 
	CONSTRAINT lease_when_running CHECK ((status = 'running') = (lease IS NOT NULL)), 
	CONSTRAINT outcome_when_done CHECK ((status = 'done') = (outcome IS NOT NULL)), 
	CONSTRAINT pictures_unique_id UNIQUE (id)
);
INSERT INTO "pictures" VALUES(1,'01a2e05fd0a74b83d11bbfbe290844d7','allowed',NULL,'c82245c594ef62d1d2f46c1ea0997f0e54a0997aaeef0e7234b1b80d0f96ab0e',NULL,'f2e0e2353bf3ea3c0ff7ce24afa02fb62b341ed4daf8aff39c0dc984495639a3','avatars',0,'done',1,0,NULL,NULL,NULL,'allow',1,'[]','{"image":{"format":"PNG","width":32,"height":24},"models":["skin@a3c590c7fba3","bare_skin@961f1f53d791"],"thresholds":{"bare_skin":{"review":0.424,"strict":0.138,"block":null}},"scores":{"bare_skin":0.0014795660972595215},"views":{"bare_skin":"whole"},"view":"whole","features":{"skin_mean":0.0007965686274509805,"global_ellipse_skin":0.0,"regions":0.0,"local_ellipse_offset":0.0,"local_ellipse_angle":0.0,"local_ellipse_roundness":0.0,"local_ellipse_area":0.0,"local_ellipse_skin":0.0,"outside_local_ellipse_skin":0.0007965686274509805},"ellipses":{},"abstention":null,"gaps":[],"network_skipped":false}','avatars@1','781784644032d4eb',X'',0,'2027-01-04 11:05:05.485000','2027-01-04 11:05:05.620000');
INSERT INTO "pictures" VALUES(2,'01a2e05fd17d4b83d1c9616d92cacc65','waiting',NULL,'0e4b05be701af4b255beeae42cef631f667fd66de0094afacb72b098fe0cc588',NULL,'17bd369aef58bf2ddf5ec0f26b873d394fc87b76506e9aef8388d87106f3956a','default',0,'done',1,0,NULL,NULL,NULL,'review',1,'[{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]','{"image":{"format":"PNG","width":32,"height":24},"models":["skin@a3c590c7fba3","bare_skin@961f1f53d791"],"thresholds":{"bare_skin":{"review":0.424,"strict":0.138,"block":null}},"scores":{},"views":{},"view":"whole","features":{"skin_mean":0.06593137254901961,"global_ellipse_skin":0.0,"regions":0.0,"local_ellipse_offset":0.0,"local_ellipse_angle":0.0,"local_ellipse_roundness":0.0,"local_ellipse_area":0.0,"local_ellipse_skin":0.0,"outside_local_ellipse_skin":0.06593137254901961},"ellipses":{},"abstention":{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."},"gaps":[],"network_skipped":false}','default@1','781784644032d4eb',X'77686F6C6500034252C02BCF43CFAB0A0BC2FD0FAB42D50FF74F002A000ABBFDC2AFFFF4D34C561707957E9A168AFA1F5E97A81AEE17805AA21A557B155FEEA886FAAAA18618030A2D3F2BCFBC20AB0AF43DFD0F40BCD50F00B0002ABFF5BBFD2C50FFF40C32561F786A7E9AE975FA1FA168A81A01E8805A55E5557BEAA0EEA87905AAA159670BCF52C72B4A42CB2F0A02C2FD4FBFCB740EF54B002E000A3AFD32CFBFF432CC0BCFAD282B4ABC302F0AF53DFD4F4030740E00B4002EEFF53AFDCD10BFF4CD321E9A07827E1E169A7A1F5697A81AEA9A215A201E557B455FEFA8679AEAA166981E9AF87D7E1EE8657A1FA068A81A1565215A55E1557BBAA0EFA89845EAA19867',0,'2027-01-04 11:05:05.667000','2027-01-04 11:05:05.714000');
INSERT INTO "pictures" VALUES(3,'01a2e05fd1cd4b83d1aa73196166336c','damaged',NULL,'d532ac5ae6fa111fc33593956c54e390c887a715cdba988bc55c490fd85be266',NULL,'b633a587c652d02386c4f16f8c6f6aab7352d97f16367c3c40576214372dd628','default',0,'done',1,0,NULL,NULL,NULL,'error',1,'[{"code":"unsupported_format","detail":"The file is an HTML page. Figleaf reads JPEG, PNG, WebP, GIF, AVIF, HEIC, JPEG XL, BMP and TIFF."}]',NULL,NULL,NULL,NULL,0,'2027-01-04 11:05:05.755000','2027-01-04 11:05:05.771000');
INSERT INTO "pictures" VALUES(4,'01a2e05fd2034b83d11a9a5b8b24e8b5','blocked',NULL,'a7c4f7d8a729b05f792ba78a2ba2f605f233f898a2541301a90b7f25161a4b7d',NULL,'2edfd8b156eb88d76fad19f8a6c3726cbb9fdcb2205ced7cb1de478187ee8c5d','default',0,'done',1,0,NULL,NULL,NULL,'block',2,'[{"code":"moderator_blocked","detail":"a moderator blocked it, and put it on the block list"},{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."}]','{"image":{"format":"PNG","width":24,"height":40},"models":["skin@a3c590c7fba3","bare_skin@961f1f53d791"],"thresholds":{"bare_skin":{"review":0.424,"strict":0.138,"block":null}},"scores":{},"views":{},"view":"whole","features":{"skin_mean":0.06495915032679739,"global_ellipse_skin":0.0,"regions":0.0,"local_ellipse_offset":0.0,"local_ellipse_angle":0.0,"local_ellipse_roundness":0.0,"local_ellipse_area":0.0,"local_ellipse_skin":0.0,"outside_local_ellipse_skin":0.06495915032679739},"ellipses":{},"abstention":{"code":"no_colour","detail":"The picture is greyscale, so colour cannot find skin in it."},"gaps":[],"network_skipped":false}','default@1','781784644032d4eb',X'77686F6C65004BC750D52BCA02D32B0A22C2FD4FBFC3540F7543002E100AAFFD32CFFFF432CC1E9205827E9E67827A1F7797A81AEA96015AA01E557B455FFAA8679AAAA1679843C72F282BCACD282B0AD53DFD4F4038540F0AB4002EEFF5AFFDC510FFF4C0321E927A7D7E9E987D7A1F8868A81A1569015A5FE1557BBAA0FAA89845AAA19867030AC2C22F4F43D7AB0A03CABD0FAB4AF50FF74F002A500A2ABDC2AFBFF4D3CC034A3D3D3F4FAC28AB0AF435BD0F54B5F50F00B0002AAFF52AFD2D50FFF40C32161F97976A1A06827A5A569EE85AFE1EA05AA21A557B055F7FA886FAAAA18698161F68686A1AF97DFE5FA160E85A01E0A05A55E5557BFAA07FA87805AAA15967',0,'2027-01-04 11:05:05.811000','2027-01-04 11:05:05.901000');
CREATE TABLE policies (
	name TEXT NOT NULL, 
	version INTEGER NOT NULL, 
	definition JSON NOT NULL, 
	removed BOOLEAN NOT NULL, 
	applied_at DATETIME NOT NULL, 
	CONSTRAINT policies_pkey PRIMARY KEY (name, version)
);
INSERT INTO "policies" VALUES('avatars',1,'{"strict":true,"scores":{},"skip_network_below":null}',0,'2027-01-04 11:05:00.140000');
CREATE TABLE previews (
	picture INTEGER NOT NULL, 
	settled_at DATETIME, 
	content BLOB NOT NULL, 
	CONSTRAINT previews_pkey PRIMARY KEY (picture), 
	CONSTRAINT previews_picture_fkey FOREIGN KEY(picture) REFERENCES pictures (seq) ON DELETE CASCADE
);
INSERT INTO "previews" VALUES(2,NULL,X'FFD8FFE000104A46494600010100000100010000FFDB00430006040506050406060506070706080A100A0A09090A140E0F0C1017141818171416161A1D251F1A1B231C1616202C20232627292A29191F2D302D283025282928FFDB0043010707070A080A130A0A13281A161A2828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828FFC00011080018002003012200021101031101FFC4001F0000010501010101010100000000000000000102030405060708090A0BFFC400B5100002010303020403050504040000017D01020300041105122131410613516107227114328191A1082342B1C11552D1F02433627282090A161718191A25262728292A3435363738393A434445464748494A535455565758595A636465666768696A737475767778797A838485868788898A92939495969798999AA2A3A4A5A6A7A8A9AAB2B3B4B5B6B7B8B9BAC2C3C4C5C6C7C8C9CAD2D3D4D5D6D7D8D9DAE1E2E3E4E5E6E7E8E9EAF1F2F3F4F5F6F7F8F9FAFFC4001F0100030101010101010101010000000000000102030405060708090A0BFFC400B51100020102040403040705040400010277000102031104052131061241510761711322328108144291A1B1C109233352F0156272D10A162434E125F11718191A262728292A35363738393A434445464748494A535455565758595A636465666768696A737475767778797A82838485868788898A92939495969798999AA2A3A4A5A6A7A8A9AAB2B3B4B5B6B7B8B9BAC2C3C4C5C6C7C8C9CAD2D3D4D5D6D7D8D9DAE2E3E4E5E6E7E8E9EAF2F3F4F5F6F7F8F9FAFFDA000C03010002110311003F00C0F863F0BBFB6AD9355F1109A1B07C35BDBA9DAD38C83B98F5084703182739040C13EDDA3689A66890795A4D85B5A295556314603385181B9BAB1E4F2493C9F5A9F4A8AD20D2ECE2D34A1B148516028FBD4C61405C364E4631CE79AB54015751D3ACB538161D4ACEDAEE156DE127896450D8233820F3827F3AF1EF887F092186CA4D43C251CDBE3F9A4B12C5F7280398C9F989E09DA49CE78C6003ED7450078C7C2AF89D69169F068BE24952DCC0AB15ADD15C23270A11F1F74818F98F181CE08CB7B24134771047341224B0C8A1D1D1832B29190411D411451400FAF2FF00887F14EC34BB292D3C37730DEEA6FF002F9D1FCF1400807767EEB9E7803201CE7A60945007FFD9');
INSERT INTO "previews" VALUES(4,'2027-01-04 11:10:05.889000',X'FFD8FFE000104A46494600010100000100010000FFDB00430006040506050406060506070706080A100A0A09090A140E0F0C1017141818171416161A1D251F1A1B231C1616202C20232627292A29191F2D302D283025282928FFDB0043010707070A080A130A0A13281A161A2828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828282828FFC00011080028001803012200021101031101FFC4001F0000010501010101010100000000000000000102030405060708090A0BFFC400B5100002010303020403050504040000017D01020300041105122131410613516107227114328191A1082342B1C11552D1F02433627282090A161718191A25262728292A3435363738393A434445464748494A535455565758595A636465666768696A737475767778797A838485868788898A92939495969798999AA2A3A4A5A6A7A8A9AAB2B3B4B5B6B7B8B9BAC2C3C4C5C6C7C8C9CAD2D3D4D5D6D7D8D9DAE1E2E3E4E5E6E7E8E9EAF1F2F3F4F5F6F7F8F9FAFFC4001F0100030101010101010101010000000000000102030405060708090A0BFFC400B51100020102040403040705040400010277000102031104052131061241510761711322328108144291A1B1C109233352F0156272D10A162434E125F11718191A262728292A35363738393A434445464748494A535455565758595A636465666768696A737475767778797A82838485868788898A92939495969798999AA2A3A4A5A6A7A8A9AAB2B3B4B5B6B7B8B9BAC2C3C4C5C6C7C8C9CAD2D3D4D5D6D7D8D9DAE2E3E4E5E6E7E8E9EAF2F3F4F5F6F7F8F9FAFFDA000C03010002110311003F00E33E13F807FE12AB96BFD44EDD1EDA4D8EAAD869DC007671CA8C1193D79C0E7257E89874EB2834F3610D9DB47625590DBA44A232AD9DC36E3183939F5C9AC8F87BA67F64782746B32B323ADBAC9224C30C8EFF003B291818C33118EA315D0D007827C61F8791E9092EBDA22A47A7961F69B6180216620064FF00649206DEC4F1C70A57B8EAB651EA7A5DE584ECEB0DD42F039420305652A719CF38345005AA2B13C15AAFF6D784B49D41A6F3E59ADD7CD936EDCCA06D7E303F88374E3D38ADBA0028A82FAEA1B1B2B8BBBA7F2EDEDE369647C13B554649C0E4F03B51401E0FF06BC7F0E8B8D0F5A7D9612C85A0B96638818F556CF0109E723182493C1247BFD1450078DFC68F1FC296D73E1BD1DFCC9DFE4BC9D188118CF31023A93D1BB0195E493B4A28A00FFFD9');
CREATE TABLE review_queue (
	picture INTEGER NOT NULL, 
	reason TEXT NOT NULL, 
	policy TEXT NOT NULL, 
	safety FLOAT NOT NULL, 
	withheld BOOLEAN NOT NULL, 
	session TEXT, 
	claimed_until DATETIME, 
	CONSTRAINT review_queue_pkey PRIMARY KEY (picture), 
	CONSTRAINT review_queue_picture_fkey FOREIGN KEY(picture) REFERENCES pictures (seq) ON DELETE CASCADE, 
	CONSTRAINT review_queue_session_fkey FOREIGN KEY(session) REFERENCES sessions (digest) ON DELETE SET NULL
);
INSERT INTO "review_queue" VALUES(2,'no_colour','default',1.0,0,NULL,NULL);
CREATE TABLE review_steps (
	seq INTEGER NOT NULL, 
	picture INTEGER NOT NULL, 
	person TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	revision INTEGER NOT NULL, 
	was_listed BOOLEAN NOT NULL, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT review_steps_pkey PRIMARY KEY (seq), 
	CONSTRAINT review_steps_picture_fkey FOREIGN KEY(picture) REFERENCES pictures (seq) ON DELETE CASCADE
);
INSERT INTO "review_steps" VALUES(1,4,'ada','block',2,0,'2027-01-04 11:05:05.888000');
CREATE TABLE sessions (
	digest TEXT NOT NULL, 
	key_digest TEXT NOT NULL, 
	expires_at DATETIME NOT NULL, 
	CONSTRAINT sessions_pkey PRIMARY KEY (digest)
);
CREATE TABLE skin_maps (
	picture INTEGER NOT NULL, 
	settled_at DATETIME, 
	content BLOB NOT NULL, 
	CONSTRAINT skin_maps_pkey PRIMARY KEY (picture), 
	CONSTRAINT skin_maps_picture_fkey FOREIGN KEY(picture) REFERENCES pictures (seq) ON DELETE CASCADE
);
INSERT INTO "skin_maps" VALUES(1,'2027-01-04 11:05:05.620000',X'89504E470D0A1A0A0000000D4948445200000020000000180800000000BE38A0E80000000F494441542815631805A360146000000318000149053A920000000049454E44AE426082');
INSERT INTO "skin_maps" VALUES(2,NULL,X'89504E470D0A1A0A0000000D4948445200000020000000180800000000BE38A0E8000000914944415428157DC1018183300004C1B3B016D6C259C0BFA642C27F1BA09DC9D683DA5626DBDA614B9D2A9FAC43530F5556DAAA4DD52A77B6DA542BCFAC8D56BEB1C6CA7736955F8CFC9672133E44FE65C510FEE411E1946784539E119972C39032E58A2932E582532A432E988C95432E186CB4B2CB8A418D5A81AC3828C65D85ACD8291827C80250C06C1E50F20638F5050DA331AD05B83C090000000049454E44AE426082');
INSERT INTO "skin_maps" VALUES(4,'2027-01-04 11:10:05.898000',X'89504E470D0A1A0A0000000D4948445200000018000000280800000000C1666589000000C0494441542815C5C14961C3400004C1A1D0149AC250107F4CD94B3964FB9DAA5C1DD456C0AB76BA5297CA669D9A3A556ED6A1A943E587559BAA95DFAC36D5CA5FD6C68127355A79B246E5958DCA1B8DE596845B533932711839B27144B6DCD8224B7E6308535E10F21621FF887C403E60C82BC2922752963C10D9F28D25E5C8C196CA96832D56966C6C8DCA928DCD5459B2B0D9D4CA9289ADA6B62C9958D4545BA60C2CD6A66A65C8C064B5A94305323058B5A91B64005C9AAB8396C3DAE1FA0226C73B5F77B02B030000000049454E44AE426082');
CREATE TABLE tallies (
	seq INTEGER NOT NULL, 
	counts JSON NOT NULL, 
	CONSTRAINT tallies_pkey PRIMARY KEY (seq)
);
INSERT INTO "tallies" VALUES(1,'{"figleaf_verdicts|allow":1,"figleaf_stage_seconds|decode|0.025":1,"figleaf_stage_seconds|decode|sum":17939,"figleaf_stage_seconds|skin_map|0.0005":1,"figleaf_stage_seconds|skin_map|sum":313,"figleaf_stage_seconds|features|0.001":1,"figleaf_stage_seconds|features|sum":524,"figleaf_stage_seconds|classifiers|0.0005":1,"figleaf_stage_seconds|classifiers|sum":399,"figleaf_stage_seconds|pdq|0.0005":1,"figleaf_stage_seconds|pdq|sum":431,"figleaf_score|bare_skin|0.1":1,"figleaf_score|bare_skin|sum":1480,"figleaf_latency_seconds|live|0.25":1,"figleaf_latency_seconds|live|sum":135000}');
INSERT INTO "tallies" VALUES(2,'{"figleaf_verdicts|review":1,"figleaf_stage_seconds|decode|0.001":1,"figleaf_stage_seconds|decode|sum":824,"figleaf_stage_seconds|skin_map|0.0005":1,"figleaf_stage_seconds|skin_map|sum":301,"figleaf_stage_seconds|features|0.0005":1,"figleaf_stage_seconds|features|sum":323,"figleaf_stage_seconds|classifiers|0.0002":1,"figleaf_stage_seconds|classifiers|sum":2,"figleaf_stage_seconds|pdq|0.0002":1,"figleaf_stage_seconds|pdq|sum":82,"figleaf_latency_seconds|live|0.05":1,"figleaf_latency_seconds|live|sum":47000}');
INSERT INTO "tallies" VALUES(3,'{"figleaf_verdicts|error":1,"figleaf_errors|unsupported_format":1,"figleaf_latency_seconds|live|0.025":1,"figleaf_latency_seconds|live|sum":16000}');
INSERT INTO "tallies" VALUES(4,'{"figleaf_verdicts|review":1,"figleaf_stage_seconds|decode|0.001":1,"figleaf_stage_seconds|decode|sum":890,"figleaf_stage_seconds|skin_map|0.0005":1,"figleaf_stage_seconds|skin_map|sum":289,"figleaf_stage_seconds|features|0.0005":1,"figleaf_stage_seconds|features|sum":315,"figleaf_stage_seconds|classifiers|0.0002":1,"figleaf_stage_seconds|classifiers|sum":2,"figleaf_stage_seconds|pdq|0.0002":1,"figleaf_stage_seconds|pdq|sum":177,"figleaf_latency_seconds|live|0.025":1,"figleaf_latency_seconds|live|sum":25000}');
CREATE TABLE workers (
	name TEXT NOT NULL, 
	problem TEXT, 
	seen_at DATETIME NOT NULL, 
	CONSTRAINT workers_pkey PRIMARY KEY (name)
);
CREATE INDEX pictures_by_created_at ON pictures (created_at);
CREATE INDEX pictures_by_external_id ON pictures (external_id, seq) WHERE external_id IS NOT NULL;
CREATE UNIQUE INDEX pictures_by_idempotency_key ON pictures (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX pictures_by_outcome ON pictures (outcome, seq) WHERE outcome IS NOT NULL;
CREATE INDEX pictures_by_outcome_and_time ON pictures (outcome, created_at) WHERE outcome IS NOT NULL;
CREATE INDEX pictures_by_sha256_seq ON pictures (sha256, seq);
CREATE INDEX pictures_by_wait_for_review ON pictures (outcome, updated_at) WHERE outcome = 'review';
CREATE INDEX pictures_held ON pictures (seq) WHERE held;
CREATE INDEX pictures_running ON pictures (seq) WHERE status = 'running';
CREATE INDEX pictures_to_fetch ON pictures (lane, seq) WHERE status = 'queued' AND url IS NOT NULL;
CREATE INDEX pictures_to_judge ON pictures (lane, seq) WHERE status = 'queued' AND url IS NULL;
CREATE INDEX pictures_to_retry ON pictures (retry_until) WHERE retry_until IS NOT NULL;
CREATE INDEX pictures_to_reuse ON pictures (sha256, analyser, seq) WHERE analyser IS NOT NULL;
CREATE INDEX skin_maps_by_settled_at ON skin_maps (settled_at);
CREATE INDEX previews_by_settled_at ON previews (settled_at);
CREATE UNIQUE INDEX changes_by_picture_revision ON changes (picture, revision);
CREATE INDEX list_entries_by_source ON list_entries (source);
CREATE UNIQUE INDEX api_keys_by_name ON api_keys (name) WHERE revoked_at IS NULL;
CREATE INDEX deliveries_by_queued_at ON deliveries (queued_at);
CREATE INDEX deliveries_by_status_change ON deliveries (status, change);
CREATE INDEX deliveries_due ON deliveries (due_at, change) WHERE due_at IS NOT NULL;
CREATE INDEX review_queue_by_policy_picture ON review_queue (policy, picture);
CREATE INDEX review_queue_by_policy_safety_picture ON review_queue (policy, safety, picture);
CREATE INDEX review_queue_by_reason_picture ON review_queue (reason, picture);
CREATE INDEX review_queue_by_reason_safety_picture ON review_queue (reason, safety, picture);
CREATE INDEX review_queue_by_safety_picture ON review_queue (safety, picture);
CREATE INDEX review_queue_by_session ON review_queue (session) WHERE session IS NOT NULL;
CREATE INDEX review_steps_by_person_seq ON review_steps (person, seq);
CREATE INDEX review_steps_by_picture_person ON review_steps (picture, person);
CREATE VIEW verdicts AS SELECT id, external_id, sha256, status, outcome, revision, json_extract(findings, '$.scores.bare_skin') AS bare_skin, json_extract(findings, '$.scores.sexual') AS sexual, json_extract(findings, '$.scores.gore') AS gore, json_extract(findings, '$.scores') AS scores, created_at, updated_at FROM pictures;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('pictures',4);
INSERT INTO "sqlite_sequence" VALUES('changes',5);
INSERT INTO "sqlite_sequence" VALUES('list_entries',2);
COMMIT;
