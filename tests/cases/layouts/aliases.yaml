# Eleven lines of aliases that stand for billions of parts.
l0: &l0 [x,x,x,x,x,x,x,x,x]
l1: &l1 [*l0,*l0,*l0,*l0,*l0,*l0,*l0,*l0,*l0]
l2: &l2 [*l1,*l1,*l1,*l1,*l1,*l1,*l1,*l1,*l1]
l3: &l3 [*l2,*l2,*l2,*l2,*l2,*l2,*l2,*l2,*l2]
l4: &l4 [*l3,*l3,*l3,*l3,*l3,*l3,*l3,*l3,*l3]
l5: &l5 [*l4,*l4,*l4,*l4,*l4,*l4,*l4,*l4,*l4]
l6: &l6 [*l5,*l5,*l5,*l5,*l5,*l5,*l5,*l5,*l5]
l7: &l7 [*l6,*l6,*l6,*l6,*l6,*l6,*l6,*l6,*l6]
l8: &l8 [*l7,*l7,*l7,*l7,*l7,*l7,*l7,*l7,*l7]
l9: &l9 [*l8,*l8,*l8,*l8,*l8,*l8,*l8,*l8,*l8]
l10: &l10 [*l9,*l9,*l9,*l9,*l9,*l9,*l9,*l9,*l9]
static_resources: {listeners: [{name: *l10}]}
